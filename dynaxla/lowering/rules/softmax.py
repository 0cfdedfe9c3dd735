"""Softmax and its relatives."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.lowering.arguments import aten, axes_of
from dynaxla.lowering.numerics import below_maximum
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.table import Op, rule


def _shifted(op: Op, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    x = cast(x, op.dtype.widened)
    peak = hlo.reduce_max(x, axes, keepdim=True)
    return below_maximum(x, peak), peak


def _softmax_and_peak(op: Op, x: Value, dim: int) -> tuple[Value, Value]:
    axes = axes_of(x, dim)
    shifted, peak = _shifted(op, x, axes)
    weights = hlo.exp(shifted)
    return weights * (1 / hlo.reduce_sum(weights, axes, keepdim=True)), peak


@rule(aten._softmax)
def softmax(op: Op, x: Value, dim: int, conversion: object) -> Value:
    return _softmax_and_peak(op, x, dim)[0]


@rule(aten._safe_softmax)
def safe_softmax(op: Op, x: Value, dim: int, conversion: object) -> Value:
    result, peak = _softmax_and_peak(op, x, dim)
    return hlo.where(hlo.eq(peak, -math.inf), 0, result)


@rule(aten._log_softmax)
def log_softmax(op: Op, x: Value, dim: int, half_to_float: bool) -> Value:
    axes = axes_of(x, dim)
    shifted, _ = _shifted(op, x, axes)
    return shifted - hlo.log(hlo.reduce_sum(hlo.exp(shifted), axes, keepdim=True))


@rule(aten.logsumexp.default)
def logsumexp(op: Op, x: Value, dims: Sequence[int], keepdim: bool) -> Value:
    x, axes = cast(x, op.dtype.widened), axes_of(x, dims)
    peak = hlo.reduce_max(hlo.real(x), axes, keepdim=True)
    peak = hlo.convert(hlo.where(hlo.eq(hlo.absolute(peak), math.inf), 0, peak), x.dtype)
    total = hlo.reduce_sum(hlo.exp(below_maximum(x, peak)), axes, keepdim=True)
    return hlo.reshape(hlo.log(total) + peak, op.shape)


@rule(aten._softmax_backward_data)
def softmax_backward(op: Op, grad: Value, y: Value, dim: int, input_dtype: object) -> Value:
    grad, y = hlo.widen(grad), hlo.widen(y)
    return y * (grad - hlo.reduce_sum(grad * y, axes_of(y, dim), keepdim=True))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(op: Op, grad: Value, y: Value, dim: int, input_dtype: object) -> Value:
    grad, y = hlo.widen(grad), hlo.widen(y)
    return grad - hlo.exp(y) * hlo.reduce_sum(grad, axes_of(y, dim), keepdim=True)
