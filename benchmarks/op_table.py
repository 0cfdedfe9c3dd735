"""Common ops at realistic sizes."""

import torch
import torch.nn.functional as F


def r(*shape, dtype=torch.float32):
    return lambda: torch.randn(shape).to(dtype)


def ints(high, *shape):
    return lambda: torch.randint(high, shape)


def smooth_grid():
    return F.affine_grid(torch.tensor([[[0.9, 0.2, 0], [-0.2, 0.9, 0]]] * 4), (4, 1, 96, 96), False)


bf16, f16, f64 = torch.bfloat16, torch.float16, torch.float64
ROWS, IMAGES, LOGITS = r(1024, 1024), r(8, 64, 56, 56), r(32, 50257)
HEADS, VOLUME = r(4, 8, 256, 64), r(2, 16, 16, 32, 32)
attention = F.scaled_dot_product_attention

# name: (function, inputs...). A name that ends in "*" is timed with its backward too.
OPS = {
    "add": (lambda a, b: a + b, ROWS, ROWS),
    "gelu*": (F.gelu, ROWS),
    "sin": (torch.sin, ROWS),
    "pow": (lambda x: x.abs() ** 1.7, ROWS),
    "sum rows": (lambda x: x.sum(1), ROWS),
    "sum columns": (lambda x: x.sum(0), ROWS),
    "amax": (lambda x: x.amax(1), ROWS),
    "var": (lambda x: x.var(1), ROWS),
    "argmax": (lambda x: x.argmax(1), LOGITS),
    "max with indices, columns": (lambda x: x.max(0), ROWS),
    "cumsum rows": (lambda x: x.cumsum(1), ROWS),
    "cumsum columns": (lambda x: x.cumsum(0), ROWS),
    "cumsum vocabulary": (lambda x: x.cumsum(1), LOGITS),
    "sort": (lambda x: x.sort(1), r(256, 1024)),
    "argsort int64": (lambda x: x.argsort(), ints(10**6, 200_000)),
    "topk 50 of 50257": (lambda x: x.topk(50), LOGITS),
    "topk 2 of 64": (lambda x: x.topk(2), r(8192, 64)),
    "topk bfloat16": (lambda x: x.topk(50), r(8, 50257, dtype=bf16)),
    "median": (lambda x: x.median(1), r(256, 1024)),
    "multinomial": (lambda x: torch.multinomial(x.softmax(1), 1), r(8, 50257)),
    "searchsorted": (lambda x: torch.bucketize(x, torch.linspace(-3, 3, 256)), r(256, 1024)),
    "softmax*": (lambda x: x.softmax(1), ROWS),
    "cross_entropy*": (F.cross_entropy, r(512, 8192), ints(8192, 512)),
    "layer_norm*": (lambda x, w: F.layer_norm(x, (1024,), w, w), ROWS, r(1024)),
    "group_norm*": (lambda x, w: F.group_norm(x, 8, w, w), IMAGES, r(64)),
    "batch_norm*": (lambda x, w: F.batch_norm(x, None, None, w, w, True), IMAGES, r(64)),
    "matmul*": (torch.mm, r(512, 768), r(768, 768)),
    "matvec": (F.linear, r(1, 2048), r(4096, 2048)),
    "bmm 4x4": (torch.bmm, r(20000, 4, 4), r(20000, 4, 4)),
    "bmm 16x16": (torch.bmm, r(2048, 16, 16), r(2048, 16, 16)),
    "attention*": (lambda q, k, v: attention(q, k, v, is_causal=True), HEADS, HEADS, HEADS),
    "cdist*": (torch.cdist, r(1024, 64), r(1024, 64)),
    "cdist p=1": (lambda a, b: torch.cdist(a, b, 1.0), r(512, 64), r(512, 64)),
    "conv 3x3*": (lambda x, w: F.conv2d(x, w, padding=1), r(4, 64, 28, 28), r(64, 64, 3, 3)),
    "conv strided*": (lambda x, w: F.conv2d(x, w, None, 2, 1), r(4, 32, 56, 56), r(64, 32, 3, 3)),
    "conv depthwise*": (lambda x, w: F.conv2d(x, w, padding=1, groups=64), IMAGES, r(64, 1, 3, 3)),
    "conv grouped*": (lambda x, w: F.conv2d(x, w, groups=32), r(4, 128, 28, 28), r(128, 4, 3, 3)),
    "conv dilated": (lambda x, w: F.conv2d(x, w, dilation=2), r(4, 64, 32, 32), r(64, 64, 3, 3)),
    "conv transposed*": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1),
        r(4, 64, 28, 28),
        r(64, 32, 4, 4),
    ),
    "conv 1-D": (F.conv1d, r(4, 80, 1500), r(128, 80, 3)),
    "conv 3-D*": (lambda x, w: F.conv3d(x, w, padding=1), VOLUME, r(16, 16, 3, 3, 3)),
    "max_pool*": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "avg_pool*": (lambda x: F.avg_pool2d(x, 2), IMAGES),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 5), IMAGES),
    "interpolate nearest*": (lambda x: F.interpolate(x, scale_factor=2), r(4, 32, 56, 56)),
    "interpolate bilinear*": (lambda x: F.interpolate(x, 112, mode="bilinear"), r(4, 32, 56, 56)),
    "interpolate bicubic": (lambda x: F.interpolate(x, 224, mode="bicubic"), r(4, 3, 320, 320)),
    "grid_sample*": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        r(4, 16, 96, 96),
        smooth_grid,
    ),
    "reflection pad*": (lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), IMAGES),
    "unfold*": (lambda x: F.unfold(x, 3, padding=1), r(4, 16, 56, 56)),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGES),
    "transpose": (lambda x: x.T.contiguous(), ROWS),
    "to channels last": (lambda x: x.contiguous(memory_format=torch.channels_last), IMAGES),
    "cat": (lambda a, b: torch.cat([a, b], 1), ROWS, ROWS),
    "roll": (lambda x: x.roll((3, 3), (2, 3)), IMAGES),
    "embedding*": (lambda w, i: F.embedding(i, w), r(8192, 256), ints(8192, 16, 256)),
    "embedding_bag": (lambda w, i: F.embedding_bag(i, w), r(20000, 64), ints(20000, 2048, 32)),
    "gather*": (lambda x, i: x.gather(1, i), ROWS, ints(1024, 1024, 256)),
    "index_add": (
        lambda x, i, y: x.index_add(0, i, y),
        r(5000, 64),
        ints(5000, 30000),
        r(30000, 64),
    ),
    "scatter_add": (lambda x, i, y: x.scatter_add(1, i, y), ROWS, ints(1024, 1024, 1024), ROWS),
    "boolean mask": (lambda x: x[x > 0], ROWS),
    "randn": (torch.randn_like, ROWS),
    "dropout*": (lambda x: F.dropout(x, 0.1), ROWS),
    "rfft": (lambda x: torch.fft.rfft(x).abs(), ROWS),
    "matmul float64": (torch.mm, r(512, 512, dtype=f64), r(512, 512, dtype=f64)),
    "softmax float64": (lambda x: x.softmax(1), r(1024, 1024, dtype=f64)),
    "conv float64": (F.conv2d, r(4, 32, 28, 28, dtype=f64), r(32, 32, 3, 3, dtype=f64)),
    "matmul bfloat16": (F.linear, r(128, 768, dtype=bf16), r(768, 768, dtype=bf16)),
    "matvec bfloat16": (F.linear, r(1, 2048, dtype=bf16), r(4096, 2048, dtype=bf16)),
    "matvec float16": (F.linear, r(1, 2048, dtype=f16), r(4096, 2048, dtype=f16)),
    "layer_norm bfloat16": (lambda x: F.layer_norm(x, (1024,)), r(1024, 1024, dtype=bf16)),
    "gelu float16": (F.gelu, r(1024, 1024, dtype=f16)),
}
