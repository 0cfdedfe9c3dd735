"""Calls of the ops that PyTorch's operator tests do not reach on a CPU."""

from functools import partial

import torch
import torch._inductor.inductor_prims
import torch.ao.quantization.fx._decomposed
from torch import randn

from dynaxla.lowering.fused_ops import ops

aten, prims, quantized = torch.ops.aten, torch.ops.prims, torch.ops.quantized_decomposed
higher_order = torch.ops.higher_order
INT8 = -128, 127, torch.int8


def flash(q):
    out, lse, a, b, rows, keys, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, q, q)
    rest = a, b, rows, keys, 0.0, False, seed, offset
    return aten._scaled_dot_product_flash_attention_backward(q, q, q, q, out, lse, *rest)


def efficient(q):
    results = aten._scaled_dot_product_efficient_attention(q, q, q, None, True)
    rest = 0.0, [True, True, True, False]
    return aten._scaled_dot_product_efficient_attention_backward(q, q, q, q, None, *results, *rest)


def cudnn(q, mask):
    forward = aten._scaled_dot_product_cudnn_attention(q, q, q, mask, True)
    out, lse, _, _, rows, keys, seed, offset, _ = forward
    rest = seed, offset, mask, None, None, rows, keys, 0.0, False
    return aten._scaled_dot_product_cudnn_attention_backward(q, q, q, q, out, lse, *rest)


def batch_norm(x, c):
    y, mean, rstd, reserve, *_ = aten._batch_norm_with_update_functional(x, c, c, c, c, 0.1, 1e-5)
    return aten.batch_norm_backward(y, x, c, c, c, mean, rstd, True, 1e-5, [True] * 3, reserve)


def weight_norm(v, g):
    w, norms = aten._weight_norm_interface(v, g)
    return aten._weight_norm_interface_backward(w, v, g, norms, 0)


def cond(x):
    return higher_order.cond(x.sum() > 0, lambda x: (x.sin(),), lambda x: (x.cos(),), (x,))


def while_loop(x):
    return higher_order.while_loop(lambda x: x.sum() < 9, lambda x: (x.exp(),), (x,), ())


def scan(x):
    return higher_order.scan(lambda total, row: (total + row, total * row), [x[0].clone()], [x], ())


def mapped(x):
    return higher_order.map_impl(lambda row: (row.sin(),), [x], [])


def subgraph(x):
    return higher_order.invoke_subgraph(lambda x: (x.sin(),), "block", x)


def scaled_mm_v2(a, b, scale):
    return aten._scaled_mm_v2(a, b, [scale], [0], [], [scale], [0], [], None, torch.bfloat16)


def cross_entropy(x, target):
    loss, *saved = ops.cross_entropy(x, target, None, 1, -100)
    return ops.cross_entropy_backward(loss, x, target, None, 1, -100, *saved)


def linear_cross_entropy(x, target):
    operands = x, x, None, None, target, None, 1, -100, x.dtype, [True, True, False]
    loss, *unscaled = ops.linear_cross_entropy(*operands)
    return ops.linear_cross_entropy_backward(loss, *operands, unscaled)


def calls():
    """Each is a function, and its arguments."""
    x, c, image, volume = randn(4, 32), randn(3), randn(2, 3, 4, 4), randn(1, 2, 2, 2, 2)
    q, one, zero = randn(2, 4, 32, 64).bfloat16(), torch.tensor(1.0), torch.tensor(0)
    small, rows = torch.ones(32, 32, dtype=torch.int8), torch.ones(32)
    fp8, ones, zeros = small.to(torch.float8_e4m3fn), torch.ones(32, 1), torch.zeros(32, 1).long()
    wide, offsets = small.bfloat16(), torch.tensor([16, 32], dtype=torch.int32)
    patches = [2, 2], [1, 1], [0, 0], [1, 1]
    iota = {"start": 1, "step": 2, "dtype": torch.int64, "device": "cpu", "requires_grad": False}
    found = [
        *[(flash, q), (efficient, q), (cudnn, q, q[..., :32].clone())],
        *[(batch_norm, image, c), (weight_norm, x, randn(4, 1))],
        *[(function, x) for function in (cond, while_loop, scan, mapped, subgraph)],
        (aten._assert_async.default, one),
        (aten._batch_norm_no_update.default, image, c, c, c, c, 0.1, 1e-5),
        (aten._native_batch_norm_legit_functional.default, image, c, c, c, c, True, 0.1, 1e-5),
        (aten._native_batch_norm_legit_no_training.default, image, c, c, c, c, 0.1, 1e-5),
        (aten._foreach_zero.default, [x]),
        (aten._grouped_mm.default, wide, torch.stack([wide, wide]).mT, offsets),
        (aten._int_mm.default, small, small),
        (aten._neg_view.default, x),
        (aten._scaled_mm.default, fp8, fp8.T, one, one, None, None, torch.bfloat16),
        (scaled_mm_v2, fp8, fp8.T, one),
        (aten._upsample_bicubic2d_aa.default, image, [3, 3], False),
        (aten._upsample_bicubic2d_aa_backward.default, image, [4, 4], [2, 3, 6, 6], False),
        (aten._upsample_nearest_exact3d.default, volume, [3, 3, 3]),
        (aten._upsample_nearest_exact3d_backward.default, volume, [2, 2, 2], [1, 2, 3, 3, 3]),
        (aten._weight_int4pack_mm_for_cpu.default, x, small[:, :16].byte(), 32, randn(1, 32, 2)),
        (aten._weight_int8pack_mm.default, x, small, rows),
        (aten.im2col.default, image, *patches),
        (aten.col2im.default, randn(2, 12, 9), [4, 4], *patches),
        (aten.native_dropout.default, x, 0.5, True),
        (aten.normal_functional.default, x),
        (aten.randperm.default, 9),
        (aten.rrelu_with_noise_functional.default, x, x, 0.1, 0.3, True),
        (aten.searchsorted.Scalar, rows, 0.5),
        (aten.true_divide.Scalar, x, 3),
        (aten.view.dtype, x, torch.int32),
        *[(function, x, torch.arange(4)) for function in (cross_entropy, linear_cross_entropy)],
        (torch.unique, x),
        (torch.bincount, offsets),
        (prims.fma.default, x, x, x),
        (prims.broadcast_in_dim.default, c, [2, 3], [1]),
        (partial(prims.iota.default, **iota), 5),
        (quantized.choose_qparams.tensor, x, -128, 127, 1e-7, torch.int8),
        (quantized.choose_qparams_symmetric.tensor, x, -128, 127, 1e-7, torch.int8),
        (quantized.choose_qparams_per_token_asymmetric.default, x, torch.int8),
        (quantized.convert_element_type.no_fuse, x, torch.float16),
    ]
    for kind, operand in (("quantize", small.float()), ("dequantize", small)):
        found += [
            (getattr(quantized, f"{kind}_per_tensor").default, operand, 0.1, 0, *INT8),
            (
                getattr(quantized, f"{kind}_per_channel").default,
                operand,
                rows,
                zero.expand(32).clone(),
                0,
                *INT8,
            ),
            (
                getattr(quantized, f"{kind}_per_token").default,
                operand,
                ones,
                zeros,
                *INT8,
                *[torch.float32] * (operand is small),
            ),
            (
                getattr(quantized, f"{kind}_per_channel_group").default,
                operand,
                ones,
                zeros,
                *INT8,
                32,
                *[torch.float32] * (operand is small),
            ),
        ]
    return found
