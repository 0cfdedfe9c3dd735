"""Cross entropy that stores no log-probabilities, and, with its linear layer, no logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.fused_ops import ops
from dynaxla.lowering.numerics import below_maximum
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.lowering.rules.losses import MEAN, nll_loss, target_weights
from dynaxla.lowering.rules.matmul import contract
from dynaxla.lowering.table import Op, rule

# Each chunk passes over the whole gradient of the matrix. With fewer rows, that costs more than its
# matmuls.
_FEWEST_ROWS = 256
_LOGITS_PER_CHUNK = 2**22
# With gradients, a chunk's logits exist twice. In fewer chunks they would outweigh the plain form.
_FEWEST_CHUNKS, _FEWEST_ROWS_OF_FEW = 4, 32


def _normalizers(logits: Value) -> tuple[Value, Value]:
    peak = hlo.reduce_max(logits, [1], keepdim=True)
    total = hlo.reduce_sum(hlo.exp(below_maximum(logits, peak)), [1], keepdim=True)
    return peak, hlo.log(total)


def _logits_gradient(log_probabilities: Value, target: Value, shares: Value) -> Value:
    """`shares` has each row's weight in the loss."""
    classes = hlo.iota(log_probabilities.shape, 1, hlo.i32)
    is_target = hlo.eq(classes, hlo.unsqueeze(hlo.convert(target, hlo.i32), 1))
    shares = hlo.unsqueeze(shares, 1)
    return hlo.exp(log_probabilities) * shares - hlo.where(is_target, shares, 0)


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


class _ChunkedLoss:
    """The operands of `linear_cross_entropy`, with their rows in chunks of one length."""

    def __init__(
        self,
        x: Value,
        matrix: Value,
        bias: Value | None,
        is_read: Value | None,
        target: Value,
        weight: Value | None,
        reduction: int,
        ignore_index: Dim,
        dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> None:
        self.matrix, self.bias, self.wanted, self.rows = matrix, bias, wanted, x.shape[0]
        like_logits = hlo.full([self.rows, matrix.shape[0]], 0, HLO_TYPES[dtype])
        target, self.counts, self.weights = target_weights(
            like_logits, target, weight, ignore_index
        )
        self.wide, self.capacity = self.weights.dtype, hlo.capacity(self.rows)
        total_weight = hlo.reduce_sum(self.weights, [0])
        self.divisor = total_weight if reduction == MEAN else hlo.as_value(1, self.wide)
        longest = max(_LOGITS_PER_CHUNK // matrix.extent[0], _FEWEST_ROWS)
        if any(wanted):
            longest = min(longest, max(self.capacity // _FEWEST_CHUNKS, _FEWEST_ROWS_OF_FEW))
        count = math.ceil(self.capacity / longest)
        self.length = math.ceil(self.capacity / count)
        self.end = count * self.length
        is_read = hlo.full([self.rows], True, hlo.pred) if is_read is None else is_read
        self.x, self.target, self.is_read = map(self.in_whole_chunks, (x, target, is_read))

    def in_whole_chunks(self, x: Value) -> Value:
        """The rows that are added, and those of the padding, are zero and are not read."""
        x = hlo.mask(hlo.align(x, [self.rows, *x.shape[1:]]), [0], 0).buffer
        return hlo.pad(x, 0, [(0, self.end - self.capacity), *[(0, 0)] * (x.ndim - 1)])

    def true_rows(self, x: Value) -> Value:
        return hlo.narrow(x, 0, 0, self.capacity).labelled([self.rows, *x.shape[1:]])

    def accumulate(
        self, scale: Value, totals: Sequence[Value], end: int | Value, matrix_axes: str
    ) -> list[Value]:
        """Go through the rows before `end`, for `scale` times the loss.

        `totals` are each row's log-probability of its target, and the three gradients.
        """
        shares = hlo.where(self.counts, scale / self.divisor * self.weights, 0)
        by_row = self.x, self.target, self.is_read, self.in_whole_chunks(shares)

        def add_chunk(start: int | Value, *totals: Value) -> list[Value]:
            picked, grad_x, grad_matrix, grad_bias = totals
            x, target, is_read, shares = (hlo.narrow(v, 0, start, self.length) for v in by_row)
            logits = contract("rk,vk->rv", x, self.matrix)
            logits = logits if self.bias is None else logits + hlo.widen(self.bias)
            logits = hlo.convert(hlo.convert(logits, x.dtype), self.wide)
            peak, log_total = _normalizers(logits)
            picked = hlo.update_slice(picked, 0, start, _picked(logits, target) - peak - log_total)
            grad = _logits_gradient(logits - peak - log_total, target, shares)
            grad = hlo.where(hlo.unsqueeze(is_read, 1), grad, 0)
            # In float16 these would underflow, for no loss scale has been applied yet.
            factor = hlo.convert(grad, x.dtype) if x.dtype is hlo.bf16 else grad
            if self.wanted[0]:
                part = contract("rv,vk->rk", factor, self.matrix)
                grad_x = hlo.update_slice(grad_x, 0, start, part)
            if self.wanted[1]:
                grad_matrix = grad_matrix + contract(f"rk,rv->{matrix_axes}", x, factor)
            if self.wanted[2]:
                grad_bias = grad_bias + hlo.reduce_sum(grad, [0])
            return [picked, grad_x, grad_matrix, grad_bias]

        if isinstance(end, int) and end == self.length:
            return add_chunk(0, *totals)
        return hlo.loop(
            [hlo.constant(0, hlo.i64), *totals],
            lambda start, *_: start < end,
            lambda start, *totals: [start + self.length, *add_chunk(start, *totals)],
        )[1:]


@rule(ops.linear_cross_entropy.default)
def linear_cross_entropy(op: Op, *operands: Any) -> list[Value]:
    loss = _ChunkedLoss(*operands)
    (classes, width), wanted = loss.matrix.shape, loss.wanted
    shapes: list[list[Dim]] = [[loss.end, 1], [loss.end, width], [width, classes], [classes]]
    pairs = zip(shapes, [True, *wanted], strict=True)
    totals = [hlo.full(shape if want else [0], 0, loss.wide) for shape, want in pairs]
    one = hlo.as_value(1, loss.wide)
    picked, grad_x, grad_matrix, grad_bias = loss.accumulate(one, totals, loss.end, "kv")
    losses = hlo.where(loss.counts, -hlo.squeeze(loss.true_rows(picked), 1) * loss.weights, 0)
    return [
        hlo.reduce_sum(losses, [0]) / loss.divisor,
        loss.true_rows(grad_x) if wanted[0] else grad_x,
        hlo.transpose(grad_matrix, [1, 0]) if wanted[1] else grad_matrix,
        grad_bias,
    ]


@rule(ops.linear_cross_entropy_backward.default)
def linear_cross_entropy_backward(op: Op, grad: Value, *operands: Any) -> list[Value]:
    """Scale the gradients that forward worked out, or start afresh if `grad` is not finite.

    A mean over no labels has such a `grad`, which must not reach the rows that are ignored.
    """
    loss = _ChunkedLoss(*operands[:-1])
    grad = hlo.convert(grad, loss.wide)
    is_finite = hlo.is_finite(grad)
    grad_x, *others = (hlo.where(is_finite, unscaled * grad, 0) for unscaled in operands[-1])
    grad_x = loss.in_whole_chunks(grad_x) if loss.wanted[0] else grad_x
    totals = [hlo.full([loss.end, 1], 0, loss.wide), grad_x, *others]
    end = hlo.where(is_finite, hlo.constant(0, hlo.i64), loss.end)
    _, grad_x, *others = loss.accumulate(grad, totals, end, "vk")
    return [loss.true_rows(grad_x) if loss.wanted[0] else grad_x, *others]
