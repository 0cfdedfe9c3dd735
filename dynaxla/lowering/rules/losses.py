"""Losses and their gradients."""

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import numerics, transcendental
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.table import Op, rule

NONE, MEAN, SUM = range(3)


def target_weights(
    x: Value, target: Value, weight: Value | None, ignore_index: Dim
) -> tuple[Value, Value, Value]:
    """The checked targets, which of them count, and their weights."""
    require(target.dtype in (hlo.i64, hlo.u8), "the targets are not int64")
    require(weight is None or weight.dtype is x.dtype, "the weights have another dtype")
    target = hlo.convert(target, hlo.i64)
    counts = hlo.ne(target, ignore_index)
    in_range = (target >= 0) & (target < x.shape[min(x.ndim - 1, 1)])
    hlo.check(in_range | ~counts, "Target is out of bounds.", IndexError)
    weights = hlo.as_value(1, x.dtype) if weight is None else hlo.take(weight, [target], [0])
    return target, counts, hlo.where(counts, hlo.widen(weights), 0)


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    op: Op, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Dim
) -> tuple[Value, Value]:
    axis = min(x.ndim - 1, 1)
    target = target if x.ndim > 1 else hlo.reshape(target, [])
    target, counts, weights = target_weights(x, target, weight, ignore_index)
    picked = hlo.squeeze(hlo.take_along(x, hlo.unsqueeze(target, axis), axis), axis)
    losses = hlo.where(counts, -hlo.widen(picked) * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses, hlo.as_value(0, x.dtype)
    total, total_weight = (hlo.reduce_sum(v, range(v.ndim)) for v in (losses, weights))
    return total / total_weight if reduction == MEAN else total, total_weight


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    op: Op,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: Dim,
    total_weight: Value,
) -> Value:
    axis = min(x.ndim - 1, 1)
    target = target if x.ndim > 1 else hlo.reshape(target, [])
    target, counts, weights = target_weights(x, target, weight, ignore_index)
    grad = hlo.widen(grad) / hlo.widen(total_weight) if reduction == MEAN else hlo.widen(grad)
    per_target = hlo.unsqueeze(hlo.where(counts, -grad * weights, 0), axis)
    chosen = hlo.eq(
        hlo.iota(x.shape, axis, hlo.i32), hlo.convert(hlo.unsqueeze(target, axis), hlo.i32)
    )
    return hlo.where(chosen, per_target, 0)


def _floats(op: Op, *operands: Value) -> list[Value]:
    require(op.dtype.is_float, "its operands are not real floats")
    return [cast(x, op.dtype.widened) for x in operands]


def _weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * cast(weight, x.dtype)


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    return (numerics.mean if reduction == MEAN else hlo.reduce_sum)(losses, range(losses.ndim))


def _chained(grad: Value, slopes: Value, reduction: int) -> Value:
    """The gradient of `_reduced` losses that have these slopes."""
    grad = cast(grad, slopes.dtype)
    return slopes * (grad / hlo.as_value(slopes.numel, grad.dtype) if reduction == MEAN else grad)


@rule(aten.mse_loss.default)
def squared_error(op: Op, x: Value, target: Value, reduction: int) -> Value:
    x, target = _floats(op, x, target)
    return _reduced((x - target) * (x - target), reduction)


@rule(aten.mse_loss_backward.default)
def squared_error_backward(op: Op, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    x, target = _floats(op, x, target)
    return _chained(grad, 2 * (x - target), reduction)


@rule(aten.huber_loss.default)
def huber_loss(op: Op, x: Value, target: Value, reduction: int, delta: float) -> Value:
    x, target = _floats(op, x, target)
    gap, limit = hlo.absolute(x - target), cast(delta, x.dtype)
    hlo.check(limit > 0, "huber_loss does not support non-positive values for delta.")
    return _reduced(hlo.where(gap < limit, 0.5 * gap * gap, limit * (gap - 0.5 * limit)), reduction)


@rule(aten.huber_loss_backward.default)
def huber_loss_backward(
    op: Op, grad: Value, x: Value, target: Value, reduction: int, delta: float
) -> Value:
    x, target = _floats(op, x, target)
    limit = cast(delta, x.dtype)
    return _chained(grad, hlo.clamp(x - target, -limit, limit), reduction)


@rule(aten.smooth_l1_loss.default)
def smooth_l1_loss(op: Op, x: Value, target: Value, reduction: int, beta: float) -> Value:
    x, target = _floats(op, x, target)
    gap, limit = hlo.absolute(x - target), cast(beta, x.dtype)
    hlo.check(limit >= 0, "smooth_l1_loss does not support negative values for beta.")
    return _reduced(hlo.where(gap < limit, 0.5 * gap * gap / limit, gap - 0.5 * limit), reduction)


@rule(aten.smooth_l1_loss_backward.default)
def smooth_l1_loss_backward(
    op: Op, grad: Value, x: Value, target: Value, reduction: int, beta: float
) -> Value:
    x, target = _floats(op, x, target)
    gap, limit = x - target, cast(beta, x.dtype)
    slopes = hlo.where(gap <= -limit, -1, hlo.where(gap >= limit, 1, gap / limit))
    return _chained(grad, slopes, reduction)


@rule(aten.soft_margin_loss.default)
def soft_margin_loss(op: Op, x: Value, target: Value, reduction: int) -> Value:
    x, target = _floats(op, x, target)
    return _reduced(hlo.log1p(hlo.exp(-x * target)), reduction)


@rule(aten.soft_margin_loss_backward.default)
def soft_margin_backward(op: Op, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    x, target = _floats(op, x, target)
    return _chained(grad, -target * numerics.sigmoid(-x * target), reduction)


@rule(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    op: Op, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    require(x.dtype is target.dtype, "the targets have another dtype")
    x, target = _floats(op, x, target)
    for name, chances in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        hlo.check((chances >= 0) & (chances <= 1), message)
    log_yes, log_no = (hlo.maximum(log, -100) for log in (hlo.log(x), transcendental.log1p(-x)))
    return _reduced(_weighted((target - 1) * log_no - target * log_yes, weight), reduction)


@rule(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    op: Op, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x, target = _floats(op, x, target)
    slopes = (x - target) / hlo.maximum((1 - x) * x, 1e-12)
    return _chained(grad, _weighted(slopes, weight), reduction)


@rule(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    op: Op, x: Value, target: Value, weight: Value | None, positive: Value | None, reduction: int
) -> Value:
    x, target = _floats(op, x, target)
    surprise = numerics.softplus(-x)
    if positive is not None:
        surprise = surprise * ((cast(positive, x.dtype) - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x + surprise, weight), reduction)
