"""`grid_sample` in two and three dimensions, and its gradients."""

import functools
import math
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
from dynaxla.lowering.storing import fused_sum, stored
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


def _as_rows(x: Value, row_axes: int) -> Value:
    """The buffer as a stored matrix, whose rows are its last `row_axes` axes."""
    shape = [math.prod(x.extent[:-row_axes]), math.prod(x.extent[-row_axes:])]
    return stored(hlo.reshape(x.buffer, shape))


def _from_rows(rows: Value, shape: Sequence[Dim]) -> Value:
    return hlo.reshape(stored(rows), [hlo.capacity(dim) for dim in shape]).labelled(shape)


class _Sampler:
    """It works on matrices of pixels or points by channels, so that a tap is one run of memory."""

    def __init__(self, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> None:
        require(
            x.dtype.is_float and x.dtype is grid.dtype, "its operands are not of one float type"
        )
        x, grid = (hlo.compact(hlo.widen(value), range(value.ndim)) for value in (x, grid))
        rank = x.ndim - 2
        self.image, self.points = hlo.move_axis(x, 1, -1), grid.shape[:-1]
        self.pixel_count = math.prod(self.image.extent[:-1])
        counter = hlo.i32 if self.pixel_count < 2**31 else hlo.i64
        pixel = hlo.iota([grid.shape[0], *[1] * 2 * rank], 0, counter)
        self.weights, self.slopes, inside = [], [], []
        for axis, size in enumerate(x.shape[2:]):
            coordinate = hlo.narrow(grid, rank + 1, rank - 1 - axis, 1)
            taps = _taps(coordinate, size, mode, padding, align_corners)
            shape = [*self.points, *hlo.replaced([1] * rank, axis, taps.weights.shape[-1])]
            position = hlo.reshape(taps.positions, shape)
            inside.append((position >= 0) & (position < size))
            pixel = pixel * x.extent[axis + 2] + hlo.convert(position, counter)
            self.weights.append(hlo.reshape(taps.weights, shape))
            self.slopes.append(hlo.reshape(taps.slopes, shape))
        self.tap_shape = [*self.points, *pixel.shape[-rank:]]
        # A tap outside the image reads one more row, of zeros, and its write is dropped.
        pixel = hlo.where(functools.reduce(operator.and_, inside), pixel, self.pixel_count)
        pixel = hlo.mask(hlo.conform(pixel, self.tap_shape), range(rank + 1), self.pixel_count)
        self.index = _as_rows(pixel, rank)
        self.tap_weights = hlo.unsqueeze(_as_rows(_product(self.weights), rank), -1)
        pixels = stored(hlo.pad(_as_rows(self.image, 1), 0, [(0, 1), (0, 0)]))
        self.values = hlo.take(pixels, [self.index], [0])
        """``[points, taps, channels]``"""


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(op: Op, x: Value, grid: Value, mode: int, padding: int, align: bool) -> Value:
    sampler = _Sampler(x, grid, mode, padding, align)
    sums = fused_sum(sampler.values * sampler.tap_weights, [1])
    return hlo.move_axis(_from_rows(sums, [*sampler.points, sampler.image.shape[-1]]), -1, 1)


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
    channels = sampler.image.shape[-1]
    grad = hlo.conform(hlo.move_axis(hlo.widen(grad), 1, -1), [*sampler.points, channels])
    grad = hlo.unsqueeze(_as_rows(grad, 1), 1)
    zeros = hlo.full([sampler.pixel_count, grad.extent[-1]], 0, grad.dtype)
    grad_x = hlo.put(zeros, [sampler.index], [0], grad * sampler.tap_weights, "add")
    terms = (sampler.values * grad).labelled([*sampler.index.shape, channels])
    pulls = _from_rows(fused_sum(terms, [2]), sampler.tap_shape)
    tap_axes = range(len(sampler.points), pulls.ndim)
    by_axis = [
        fused_sum(pulls * _product(hlo.replaced(sampler.weights, axis, slope)), tap_axes)
        for axis, slope in enumerate(sampler.slopes)
    ]
    grad_x = hlo.move_axis(_from_rows(grad_x, sampler.image.shape), -1, 1)
    return grad_x, hlo.stack(by_axis[::-1], -1)
