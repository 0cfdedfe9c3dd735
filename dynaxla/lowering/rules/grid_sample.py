"""`grid_sample` in two and three dimensions, and its gradients."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import opaque, true_divide
from dynaxla.lowering.rules.resampling import cubic_far, cubic_near
from dynaxla.lowering.table import Op, rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_CUBIC_A = -0.75


@dataclass(frozen=True)
class _Taps:
    """Along one spatial axis: ``[batch, *points, taps]``."""

    positions: Value
    weights: Value
    slopes: Value
    """The derivative of `weights` by the grid's coordinate."""


def _bounded(x: Value, length: Value, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """A coordinate brought into the image as `padding` says, and its derivative."""
    slope = hlo.as_value(1, x.dtype)
    if padding == REFLECTION:
        low, span = (0.0, length - 1) if align_corners else (-0.5, length)
        distance = hlo.absolute(x - low)
        is_mirrored = hlo.eq(hlo.remainder(hlo.floor(true_divide(distance, span)), 2), 1)
        slope = hlo.where(is_mirrored ^ (x < low), -slope, slope)
        rest = hlo.remainder(distance, span)
        x = hlo.where(span > 0, hlo.where(is_mirrored, span - rest, rest) + low, 0)
    if padding != ZEROS:
        slope = hlo.where((x > 0) & (x < length - 1), slope, 0)
        x = hlo.where(x > 0, hlo.minimum(x, length - 1), 0)
    return x, slope


def _taps(coordinate: Value, size: Dim, mode: int, padding: int, align_corners: bool) -> _Taps:
    length = hlo.as_value(size, coordinate.dtype)
    scale = (length - 1) * 0.5 if align_corners else length * 0.5
    x = opaque(opaque(coordinate + 1) * scale)
    x = x if align_corners else opaque(x - 0.5)
    if mode == CUBIC:
        positions = hlo.floor(x) + (hlo.iota([4], 0, x.dtype) - 1)
        d, a = hlo.absolute(x - positions), _CUBIC_A
        is_near = hlo.constant([False, True, True, False], hlo.pred)
        weights = hlo.where(is_near, cubic_near(d, a), cubic_far(d, a))
        rates = hlo.where(is_near, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * ((3 * d - 10) * d + 8))
        slopes = rates * hlo.constant([1, 1, -1, -1], x.dtype) * scale
        return _Taps(_bounded(positions, length, padding, align_corners)[0], weights, slopes)
    x, slope = _bounded(x, length, padding, align_corners)
    if mode == NEAREST:
        nearest = hlo.elementwise("round_nearest_even", x)
        return _Taps(nearest, hlo.full(x.shape, 1, x.dtype), hlo.full(x.shape, 0, x.dtype))
    positions = hlo.floor(x) + hlo.iota([2], 0, x.dtype)
    slopes = hlo.broadcast_to(hlo.constant([-1, 1], x.dtype) * slope * scale, positions.shape)
    return _Taps(positions, 1 - hlo.absolute(x - positions), slopes)


def _product(factors: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, factors)


class _Sampler:
    """Its values are ``[batch, *points, *taps, channels]``, or broadcast to that."""

    def __init__(self, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> None:
        rank = x.ndim - 2
        require(
            x.dtype.is_float and x.dtype is grid.dtype, "its operands are not of one float type"
        )
        x, grid = hlo.widen(x), hlo.widen(grid)
        self.axes = [0, *range(2, x.ndim)]
        self.tap_axes = range(rank + 1, 2 * rank + 1)
        self.weights, self.slopes, positions, inside = [], [], [], []
        for axis, size in enumerate(x.shape[2:]):
            coordinate = hlo.narrow(grid, rank + 1, rank - 1 - axis, 1)
            taps = _taps(coordinate, size, mode, padding, align_corners)
            shape = [*grid.shape[:-1], *hlo.replaced([1] * rank, axis, taps.weights.shape[-1])]
            position = hlo.reshape(taps.positions, shape)
            inside.append((position >= 0) & (position < size))
            positions.append(hlo.where(inside[-1], hlo.convert(position, hlo.i64), -1))
            self.weights.append(hlo.reshape(taps.weights, [*shape, 1]))
            self.slopes.append(hlo.reshape(taps.slopes, [*shape, 1]))
        self.index = [hlo.iota(positions[0].shape, 0), *positions]
        is_inside = hlo.unsqueeze(functools.reduce(operator.and_, inside), -1)
        self.values = hlo.where(is_inside, hlo.take(x, self.index, self.axes), 0)


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(op: Op, x: Value, grid: Value, mode: int, padding: int, align: bool) -> Value:
    sampler = _Sampler(x, grid, mode, padding, align)
    sums = hlo.reduce_sum(sampler.values * _product(sampler.weights), sampler.tap_axes)
    return hlo.move_axis(sums, -1, 1)


@rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    op: Op,
    grad: Value,
    x: Value,
    grid: Value,
    mode: int,
    padding: int,
    align: bool,
    wanted: Sequence[bool],
) -> tuple[Value, Value]:
    sampler = _Sampler(x, grid, mode, padding, align)
    grad = hlo.move_axis(hlo.widen(grad), 1, -1)
    grad = hlo.reshape(grad, [*grad.shape[:-1], *[1] * len(sampler.tap_axes), grad.shape[-1]])
    shares = grad * _product(sampler.weights)
    grad_x = hlo.put(hlo.full(x.shape, 0, grad.dtype), sampler.index, sampler.axes, shares, "add")
    pulls = hlo.reduce_sum(sampler.values * grad, [-1], keepdim=True)
    by_axis = [
        hlo.reduce_sum(pulls * _product(hlo.replaced(sampler.weights, a, slope)), sampler.tap_axes)
        for a, slope in enumerate(sampler.slopes)
    ]
    return grad_x, hlo.concatenate(by_axis[::-1], -1)
