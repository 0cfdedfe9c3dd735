"""The expressions that programs are made of, and the names that those may use."""

import math
import re

import torch
import torch.nn.functional as F

# Inputs lie on a coarse grid, so an EXACT op gives eager's very bits. A ROUNDS op may not, and a
# JUMPS op, which would magnify that, is given only values that were never rounded. OFF_GRID ops
# round, but must round as eager does. SUMS are exact on the grid, except in half precision.
EXACT, OFF_GRID, ROUNDS, JUMPS, SUMS = "exact", "off grid", "rounds", "jumps", "sums"

# X, Y, Z: tensors; D, E: axes of X; K: 1 to 3; I: an index; C: a number; B: a bool; T: a dtype.
# Eager disagrees with itself on gelu(inf), on hardtanh's gradient at NaN, and on whether an
# infinite weight meets a convolution's padding, so those are avoided.
OPS = {
    EXACT: """
        X.transpose(D, E) | X.movedim(D, E) | X.unsqueeze(D) | X.flatten() | X.flatten(D)
        X.reshape(-1, X.shape[D]) | X.reshape(X.shape[::-1]) | X.select(D, I) | X.contiguous()
        X[1:] | X[:-1] | X[..., K:] | X[..., :-K] | X[::2] | X[..., 1::K] | X[-K:] | X[..., :K]
        X[: X.shape[0] // 2] | X[..., X.shape[-1] // 2 :] | X.narrow(D, 1, X.shape[D] - 1)
        X.diagonal(I, D, E) | X.unfold(D, 2, K) | X.chunk(2, D)[-1] | X.clone() | X.detach()
        X.unsqueeze(0).expand(K, *X.shape) | X.unsqueeze(-1).expand(*X.shape, Y.shape[0])
        torch.cat([X, Y], D) | torch.cat([X, Y, X], D) | torch.stack([X, Y], D) | X.flip(D)
        torch.cat([X.flatten(), Y.flatten()]) | X.flip(D, E) | X.roll(I, D) | X.roll(K)
        X.repeat_interleave(K, D) | X.repeat(*[2] * X.dim()) | X.tril(I) | X.triu(I)
        F.pad(X, (K, I)) | F.pad(X, (I, K, 1, 0), value=C) | F.pad(X, (1, 1), mode='reflect')
        F.pad(X, (K, 1), mode='replicate') | F.pad(X, (1, 1), mode='circular') | X.diag_embed()
        X + Y | X - Y | X * Y | X + C | X * C | C - X | -X | torch.add(X, Y, alpha=2)
        X * X.shape[D] | X + torch.arange(X.shape[-1]) | X.to(torch.float64) | X.float()
        torch.where(Y, X, Z) | X.masked_fill(Y, C) | X & Y | X ^ Y | ~X | X.diff(dim=D)
        X.index_select(D, index(Y, X.shape[D])) | X[index(Y, X.shape[0])] | X[..., [0, -1]]
        X[..., index(Y, X.shape[-1]) - X.shape[-1]] | X.gather(D, spread(X, D))
        X[index(Y, X.shape[0]), index(Y, X.shape[1])] | X.take(index(Y, X.numel()))
        F.embedding(index(Y, X.shape[0]), X) | torch.full_like(X, C) | X[Y] | X.masked_select(Y)
        X.index_fill(D, index(Y, X.shape[D]), C) | torch.eye(X.shape[D], Y.shape[0])
        F.interpolate(X, scale_factor=2.0) | torch.outer(X.flatten()[:9], Y.flatten())
        X.slice_scatter(X.narrow(D, 0, 1) * 2, D, -1)
        X.add_(Y) | X.mul_(C) | X.sub_(C) | X.copy_(Y) | X.neg_() | X.masked_fill_(Y, C)
        X[1:].mul_(2) | X[..., ::2].fill_(C) | X.select(D, I).zero_() | X.diagonal().add_(1)
        X[..., -1:].copy_(X[..., :1].clone()) | X.transpose(D, E)[:K].add_(1) | X.tril_()
        X.index_fill_(D, index(Y, X.shape[D]), C) | X.index_put_((Y,), X.new_tensor(C))
        shift_(X, D, K, B) | shift_(X * 2, D, K, B).unsqueeze(E) | shift_(X + Y, D, K, B).flatten()
        shift_(-X, D, K, B).transpose(D, E) | shift_(X * 2, D, K, B)[None] + Y
        difference_(X, D, K) | difference_(X.clone(), D, K).unsqueeze(E) | X.copy_(X.flip(D))
        X[1:].copy_(X[:-1] + 1)[None] | X.copy_(X.roll(I, D)).reshape(X.shape[::-1])
        F.pad(X, (1, 0)).reshape(-1, X.shape[0])[1:].reshape(X.shape) | X.reshape(X.shape[0], -1)
        X.flatten()[: X.numel() // K * K].view(-1, K) | X[: Y.shape[0]] | X.split(7, D)[0]
        X + (X.shape[D] * 6364136223846793005 + 1) % 7 | X * (-X.shape[D] // 16)
        X + (Y.shape[0] - X.shape[D]) % 3 | X + X.shape[D] % -K
    """,
    OFF_GRID: """
        X * 0.3 | X * 1.1 + Y | X * 0.7 * Y - Z | (p := X * 0.3) * p - Y * 0.7
    """,
    (OFF_GRID, JUMPS): """
        (p := X * 0.3) - p.amax(D, keepdim=True) | ((p := X * 1.1) * p - (q := p.clone()) * q) > 0
        (p := X * 0.7 + Y) == p.amax(D, keepdim=True) | (X * 0.3 * Y - Y * (X * 0.3)).sign()
        ((p := X * 0.3 * Y) + Z).amax(D, keepdim=True) + p | torch.maximum(p := X * 0.3, p + Y) - p
        torch.where((p := X * 1.1) + Y > Y + p, p, Y) | ((p := X * 0.3) - p.flip(D)).sign()
    """,
    SUMS: """
        X.sum(D) | X.sum(D, keepdim=True) | X.sum() | X.sum((D, E)) | X.nansum(D) | X.cumsum(D)
        X.flatten().cumsum(0) | X @ Y | X @ Y.mT | X.mT @ Y | X @ X.mT | X.trace()
        X.scatter_add(D, spread(X, D), X) | X.index_add(0, index(Y, X.shape[0])[:2], X[:2])
        X.index_put((index(Y, X.shape[0]),), X[0], accumulate=True) | X.cumsum_(D)
        F.conv1d(X.reshape(1, 1, -1), finite(Y).flatten()[:2].view(1, 1, 2), None, K, 1)
        F.conv2d(X[None, None], X.new_ones(2, 1, 2, 2), stride=K, padding=1)
        F.conv_transpose1d(X[:, None], X.new_ones(1, 2, 3), stride=K)
    """,
    ROUNDS: """
        X.softmax(D) | X.log_softmax(D) | X.logsumexp(D) | X.mean(D) | X.mean() | X.var(D)
        X.mean(D, keepdim=True) | X.nanmean(D) | X.tanh() | X.sigmoid()
        F.gelu(X.tanh()) | F.silu(X)
        F.softplus(X) | X / 3 | X / X.shape[D] | X.tanh().exp() | X.sigmoid().cumprod(D)
        X.tanh().prod(D) | X.logcumsumexp(D) | X.sigmoid_() | torch.lerp(X, Y, 0.25) | X.atan()
        X.to(torch.bfloat16) | X.half() | F.avg_pool1d(X, 2, K, 1, B, B) | torch.logaddexp(X, Y)
        F.avg_pool2d(X, 2, K, 1, B, B) | F.adaptive_avg_pool1d(X, K)
        F.interpolate(X, size=K + 3, mode='linear', align_corners=B)
        F.cross_entropy(X, spread(X, 1)[:, 0]) | F.mse_loss(X, Y)
        F.scaled_dot_product_attention(X, X, X, is_causal=B)
    """,
    JUMPS: """
        X > C | X <= Y | X == Y | X != 0 | X.isnan() | X.isfinite() | X.to(T) | X.floor()
        X.round() | X.sign() | X.abs() | X.relu() | X.relu_() | X.clamp(-1, C) | X.clamp_(min=C)
        torch.maximum(X, Y) | torch.fmin(X, Y) | X.amax(D) | X.amin(D, keepdim=True) | X.max()
        X.argmax(D) | X.argmin() | X.max(D)[0] | X.min(D)[1] | X.any(D) | X.all(D) | X % 2
        X // 2 | X.sort(dim=D, descending=B, stable=True)[0] | X.argsort(dim=D, stable=True)
        X.detach().topk(K, D, B)[0] | X.detach().topk(X.shape[D] // 2, D, B)[0] | X.cummax(D)[0]
        X.cummin(D)[1] | X.detach().median(D)[0] | X.detach().kthvalue(K, D)[0] | X[X > C]
        (X > C).nonzero() | X.count_nonzero(D) | X.nan_to_num(1.0, 2.0, -2.0) | X.fmod(2)
        torch.where(X > 0, X, Y) | X.masked_fill(X < C, -math.inf) | F.max_pool1d(X, 2, K)
        F.max_pool2d(X, 2, K, 1, ceil_mode=B) | torch.isin(X, Y) | F.hardtanh(X.detach())
        X.scatter_reduce(D, spread(X, D), X, 'amax', include_self=B) | X.detach().nanmedian()
        torch.searchsorted(torch.arange(X.shape[D]) - 2.0, X.contiguous(), right=B)
    """,
    (JUMPS, ROUNDS): """
        X / Y | X.sqrt() | X.log() | X.reciprocal() | X.std(D) | X.norm(dim=D) | X.sin() | X ** 3
        F.layer_norm(X, X.shape[-1:], eps=0.1) | F.normalize(X, dim=D) | torch.atan2(X, Y)
        F.batch_norm(X, None, None, training=True, eps=0.1) | F.group_norm(X, 1, eps=0.1)
        F.rms_norm(X, X.shape[-1:], eps=0.1) | torch.cdist(X, X + 1, p=1.0)
    """,
}
TEMPLATES = [
    (template.strip(), kinds if isinstance(kinds, tuple) else (kinds,))
    for kinds, text in OPS.items()
    for template in re.split(r" \| |\n", text.strip())
]


def index(like, size):
    return (torch.arange(like.shape[0]) * 5 + 1) % size


def spread(x, axis):
    return (torch.arange(x.numel()).view(x.shape) * 7 + 2) % x.shape[axis]


def finite(x):
    return x.nan_to_num(1, 2, -2)


def shift_(x, axis, steps, forward):
    """A write that overlaps its own source."""
    length = x.shape[axis] - steps
    source, target = (0, steps) if forward else (steps, 0)
    x.narrow(axis, target, length).copy_(x.narrow(axis, source, length).clone())
    return x


def difference_(x, axis, steps):
    length = x.shape[axis] - steps
    later = x.narrow(axis, steps, length)
    later.copy_(later - 2 * x.narrow(axis, 0, length))
    return x


SCOPE = {"torch": torch, "F": F, "math": math} | {
    helper.__name__: helper for helper in (index, spread, finite, shift_, difference_)
}
