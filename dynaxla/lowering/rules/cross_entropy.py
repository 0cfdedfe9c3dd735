"""Cross entropy that stores no log-probabilities, and, with its linear layer, no logits."""

from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.fused_ops import ops
from dynaxla.lowering.numerics import below_maximum
from dynaxla.lowering.rules.losses import MEAN, nll_loss, target_weights
from dynaxla.lowering.rules.matmul import contract
from dynaxla.lowering.table import Op, rule

# Each chunk adds to the whole gradient of the matrix; with fewer rows that outweighs its products.
_FEWEST_ROWS = 256
_LOGITS_PER_CHUNK = 2**22


def _normalizers(logits: Value) -> tuple[Value, Value]:
    peak = hlo.reduce_max(logits, [1], keepdim=True)
    total = hlo.reduce_sum(hlo.exp(below_maximum(logits, peak)), [1], keepdim=True)
    return peak, hlo.log(total)


def _logits_gradient(log_probabilities: Value, target: Value, shares: Value) -> Value:
    """`shares` has each row's weight in the loss."""
    classes = hlo.iota(log_probabilities.shape, 1, hlo.i32)
    is_target = hlo.eq(classes, hlo.unsqueeze(hlo.convert(target, hlo.i32), 1))
    probabilities = hlo.exp(log_probabilities)
    return hlo.where(is_target, probabilities - 1, probabilities) * hlo.unsqueeze(shares, 1)


def _picked(logits: Value, target: Value) -> Value:
    return hlo.take_along(logits, hlo.unsqueeze(target, 1), 1)


@rule(ops.cross_entropy.default)
def cross_entropy(op: Op, logits: Value, *loss: Any) -> tuple[Value, ...]:
    peak, log_total = _normalizers(hlo.widen(logits))
    log_probabilities = hlo.convert(hlo.widen(logits) - peak - log_total, logits.dtype)
    return *nll_loss(op, log_probabilities, *loss), peak, log_total


@rule(ops.cross_entropy_backward.default)
def cross_entropy_backward(
    op: Op,
    grad: Value,
    logits: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: Dim,
    total_weight: Value,
    peak: Value,
    log_total: Value,
) -> Value:
    target, counts, weights = target_weights(logits, target, weight, ignore_index)
    grad = hlo.widen(grad) / hlo.widen(total_weight) if reduction == MEAN else hlo.widen(grad)
    shares = hlo.where(counts, grad * weights, 0)
    return _logits_gradient(hlo.widen(logits) - peak - log_total, target, shares)


@rule(ops.linear_cross_entropy.default)
def linear_cross_entropy(
    op: Op,
    x: Value,
    matrix: Value,
    bias: Value | None,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: Dim,
    dtype: object,
    wanted: Sequence[bool],
) -> list[Value]:
    classes, width = matrix.shape
    like_logits = hlo.full([x.shape[0], classes], 0, op.dtype)
    target, counts, weights = target_weights(like_logits, target, weight, ignore_index)
    total_weight = hlo.reduce_sum(weights, [0])
    shares = hlo.where(counts, weights / total_weight if reduction == MEAN else weights, 0)
    # Padded rows become ordinary ones that have no weight.
    rows = x.shape[0]
    x, target, shares = (
        hlo.mask(hlo.align(v, [rows, *v.shape[1:]]), [0], 0).buffer for v in (x, target, shares)
    )
    wide = op.dtype.widened

    def add_chunk(start: int | Value, length: int, totals: Sequence[Value]) -> list[Value]:
        picked, grad_x, grad_matrix, grad_bias = totals
        part, labels, own = (hlo.narrow(v, 0, start, length) for v in (x, target, shares))
        logits = contract("rk,vk->rv", part, matrix)
        logits = logits if bias is None else logits + hlo.widen(bias)
        logits = hlo.convert(hlo.convert(logits, x.dtype), wide)
        peak, log_total = _normalizers(logits)
        picked = hlo.update_slice(picked, 0, start, _picked(logits, labels) - peak - log_total)
        grad = _logits_gradient(logits - peak - log_total, labels, own)
        # In float16 these would underflow, for no loss scale has been applied yet.
        factor = hlo.convert(grad, x.dtype) if x.dtype is hlo.bf16 else grad
        if wanted[0]:
            grad_x = hlo.update_slice(grad_x, 0, start, contract("rv,vk->rk", factor, matrix))
        if wanted[1]:
            grad_matrix = grad_matrix + contract("rk,rv->kv", part, factor)
        if wanted[2]:
            grad_bias = grad_bias + hlo.reduce_sum(grad, [0])
        return [picked, grad_x, grad_matrix, grad_bias]

    shapes = [x.shape, [width, classes], [classes]]
    totals = [hlo.full([x.extent[0], 1], 0, wide)]
    totals += [
        hlo.full(s if want else [0], 0, wide) for s, want in zip(shapes, wanted, strict=True)
    ]
    length = max(_LOGITS_PER_CHUNK // hlo.capacity(classes), _FEWEST_ROWS)
    end = x.extent[0] - x.extent[0] % length
    if end:
        totals = hlo.loop(
            [hlo.constant(0, hlo.i64), *totals],
            lambda start, *_: start < end,
            lambda start, *totals: [start + length, *add_chunk(start, length, totals)],
        )[1:]
    if end < x.extent[0]:
        totals = add_chunk(end, x.extent[0] - end, totals)
    picked, grad_x, grad_matrix, grad_bias = totals
    losses = hlo.where(counts, -hlo.squeeze(picked, 1).labelled([rows]) * weights, 0)
    loss = hlo.reduce_sum(losses, [0])
    return [
        loss / total_weight if reduction == MEAN else loss,
        grad_x.labelled([rows, width]) if wanted[0] else grad_x,
        hlo.transpose(grad_matrix, [1, 0]) if wanted[1] else grad_matrix,
        grad_bias,
    ]
