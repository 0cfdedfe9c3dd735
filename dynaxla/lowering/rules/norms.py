"""Layer, group and batch normalization, forward and backward."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import along, aten, count_along, shaped
from dynaxla.lowering.numerics import mean, true_divide
from dynaxla.lowering.table import Op, rule

Maybe = Value | None


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    centre = mean(x, axes, keepdim=True)
    return centre, mean((x - centre) * (x - centre), axes, keepdim=True)


def _input_gradient(grad: Value, normalized: Value, rstd: Value, axes: Sequence[int]) -> Value:
    """`grad` is with respect to the normalized values."""
    drift = mean(grad, axes, keepdim=True) + normalized * mean(
        grad * normalized, axes, keepdim=True
    )
    return (grad - drift) * rstd


@rule(aten.native_layer_norm)
def layer_norm(
    op: Op, x: Value, shape: Sequence[Dim], weight: Maybe, bias: Maybe, eps: float
) -> list[Maybe]:
    x = hlo.widen(x)
    centre, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    rstd = hlo.rsqrt(variance + eps)
    y = (x - centre) * rstd
    y = y if weight is None else y * hlo.convert(weight, y.dtype)
    return shaped(op, y if bias is None else y + hlo.convert(bias, y.dtype), centre, rstd)


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    op: Op,
    grad: Value,
    x: Value,
    shape: Sequence[Dim],
    centre: Value,
    rstd: Value,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> list[Maybe]:
    grad, x, centre, rstd = map(hlo.widen, (grad, x, centre, rstd))
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    normalized = (x - centre) * rstd
    scaled = grad if weight is None else grad * hlo.convert(weight, grad.dtype)
    grad_x = _input_gradient(scaled, normalized, rstd, inner)
    return shaped(op, grad_x, hlo.reduce_sum(grad * normalized, outer), hlo.reduce_sum(grad, outer))


def _per_channel(y: Value, weight: Maybe, bias: Maybe) -> Value:
    y = y if weight is None else y * along(weight, 1, y)
    return y if bias is None else y + along(bias, 1, y)


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


def _spread(v: Value, x: Value) -> Value:
    """From [channels] or [batch, channels] to the shape of `x`."""
    return hlo.broadcast_in_dim(hlo.convert(v, x.dtype), x.shape, range(2 - v.ndim, 2))


def summed_axes(x: Value, by_sample: bool) -> list[int]:
    return _all_but_channels(x)[by_sample:]


@hlo.overridable
def channel_moments(x: Value, by_sample: bool = False) -> tuple[Value, Value]:
    centre, variance = _moments(x, summed_axes(x, by_sample))
    shape = x.shape[not by_sample : 2]
    return hlo.reshape(centre, shape), hlo.reshape(variance, shape)


def _normalized(x: Value, centre: Value, rstd: Value) -> Value:
    return (x - _spread(centre, x)) * _spread(rstd, x)


@hlo.overridable
def channel_gradients(grad: Value, x: Value, centre: Value, rstd: Value) -> tuple[Value, Value]:
    """Those of a norm's weight and bias, in the shape of `centre`."""
    axes = summed_axes(x, centre.ndim == 2)
    return hlo.reduce_sum(grad * _normalized(x, centre, rstd), axes), hlo.reduce_sum(grad, axes)


# Group norm forms its groups from each channel's sums. Splitting the channels of the whole tensor
# would undo the layout that the convolutions around it share.
def _in_groups(by_channel: Value, groups: int) -> Value:
    batch, channels = by_channel.shape
    return hlo.reshape(by_channel, [batch, groups, channels // groups])


def _by_channel(by_group: Value, channels: Dim) -> Value:
    batch, groups = by_group.shape[:2]
    by_group = hlo.reshape(hlo.widen(by_group), [batch, groups, 1])
    repeated = hlo.broadcast_to(by_group, [batch, groups, channels // groups])
    return hlo.barrier(hlo.reshape(repeated, [batch, channels]))[0]


@rule(aten.native_group_norm)
def group_norm(
    op: Op, x: Value, weight: Maybe, bias: Maybe, n: Dim, c: Dim, area: Dim, groups: int, eps: float
) -> list[Maybe]:
    x = hlo.widen(x)
    centres, variances = (_in_groups(v, groups) for v in hlo.barrier(*channel_moments(x, True)))
    centre, between = _moments(centres, [2])
    rstd = hlo.rsqrt(between + mean(variances, [2], keepdim=True) + eps)
    normalized = _normalized(x, *(_by_channel(v, x.shape[1]) for v in (centre, rstd)))
    return shaped(op, _per_channel(normalized, weight, bias), centre, rstd)


@rule(aten.native_group_norm_backward)
def group_norm_backward(
    op: Op,
    grad: Value,
    x: Value,
    centre: Value,
    rstd: Value,
    weight: Maybe,
    n: Dim,
    c: Dim,
    area: Dim,
    groups: int,
    wanted: Sequence[bool],
) -> list[Maybe]:
    x, channels = hlo.widen(x), x.shape[1]
    grad = hlo.reshape(hlo.widen(grad), x.shape)
    centre, rstd = _by_channel(centre, channels), _by_channel(rstd, channels)
    totals = hlo.barrier(*channel_gradients(grad, x, centre, rstd))
    count = hlo.as_value(count_along(x, range(1, x.ndim)) // groups, x.dtype)
    weighted = (_in_groups(_per_channel(total, weight, None), groups) for total in totals)
    means = (true_divide(hlo.reduce_sum(each, [2]), count) for each in weighted)
    slope, offset = (_spread(_by_channel(each, channels), x) for each in means)
    drift = offset + _normalized(x, centre, rstd) * slope
    grad_x = (_per_channel(grad, weight, None) - drift) * _spread(rstd, x)
    return shaped(op, grad_x, *(hlo.reduce_sum(total, [0]) for total in totals))


def _normalize_channels(x: Value, centre: Value, rstd: Value, weight: Maybe, bias: Maybe) -> Value:
    scale = rstd if weight is None else rstd * hlo.convert(weight, rstd.dtype)
    return _per_channel(x - along(centre, 1, x), scale, bias)


@rule(aten._native_batch_norm_legit_functional)
def batch_norm(
    op: Op,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Maybe]:
    x, axes = hlo.widen(x), _all_but_channels(x)
    running = [None if r is None else hlo.convert(r, x.dtype) for r in (running_mean, running_var)]
    if training:
        centre, variance = channel_moments(x)
        count = hlo.as_value(count_along(x, axes), x.dtype)
        running = [
            None if old is None else old * (1 - momentum) + new * momentum
            for old, new in zip(running, (centre, variance * count / (count - 1)), strict=True)
        ]
    else:
        assert running[0] is not None and running[1] is not None
        centre, variance = running[0], running[1]
    rstd = hlo.rsqrt(variance + eps)
    y = _normalize_channels(x, centre, rstd, weight, bias)
    return shaped(op, *[y, centre, rstd, *running][: len(op.results)])


@rule(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval(
    op: Op, x: Value, weight: Maybe, bias: Maybe, centre: Value, var: Value, _: float, eps: float
) -> list[Maybe]:
    return batch_norm(op, x, weight, bias, centre, var, False, 0.0, eps)


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    op: Op, x: Value, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> list[Maybe]:
    return batch_norm(op, x, weight, bias, None, None, training, momentum, eps)


@rule(aten.native_batch_norm_backward)
def batch_norm_backward(
    op: Op,
    grad: Value,
    x: Value,
    weight: Maybe,
    running_mean: Value,
    running_var: Value,
    centre: Value,
    rstd: Value,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Maybe]:
    grad, x, axes = hlo.widen(grad), hlo.widen(x), _all_but_channels(x)
    if not training:
        centre, rstd = running_mean, hlo.rsqrt(hlo.widen(running_var) + eps)
    centre, rstd = hlo.convert(centre, x.dtype), hlo.convert(rstd, x.dtype)
    totals = channel_gradients(grad, x, centre, rstd)
    if training:
        count = hlo.as_value(count_along(x, axes), x.dtype)
        slope, offset = (along(true_divide(total, count), 1, x) for total in totals)
        grad = grad - (offset + _normalized(x, centre, rstd) * slope)
    scale = rstd if weight is None else rstd * hlo.convert(weight, x.dtype)
    return shaped(op, grad * along(scale, 1, x), *totals)


def _with_reserve(op: Op, *arguments: Any) -> list[Maybe]:
    """`batch_norm` for the ops whose fourth result is a workspace that only cuDNN fills."""
    reserve = op.results[3]
    assert reserve is not None
    require(sizes.same_shape(reserve.shape, [0]), "it has a workspace for cuDNN")
    plain = dataclasses.replace(op, results=[*op.results[:3], *op.results[4:]])
    results = batch_norm(plain, *arguments)
    return [*results[:3], hlo.full([0], 0, reserve.dtype), *results[3:]]


@rule(aten._batch_norm_with_update_functional.default)
def batch_norm_with_update(op: Op, *arguments: Any) -> list[Maybe]:
    return _with_reserve(op, *arguments[:5], True, *arguments[5:])


@rule(aten._batch_norm_no_update.default)
def batch_norm_without_update(op: Op, *arguments: Any) -> list[Maybe]:
    return _with_reserve(op, *arguments[:5], False, *arguments[5:])


@rule(aten.batch_norm_backward.default)
def batch_norm_backward_with_reserve(op: Op, *arguments: Any) -> list[Maybe]:
    return batch_norm_backward(op, *arguments[:-1])
