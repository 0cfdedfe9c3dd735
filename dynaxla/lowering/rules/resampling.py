"""Interpolation, adaptive averages and edge padding: along each axis, a weighted sum of taps.

The gradient scatters along the same taps. torch splits the commonest forms of interpolation into
gathers before any backend sees them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value, shapes
from dynaxla.ir import sizes, traits
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import numerics
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.table import Op, rule

Table = tuple[np.ndarray, np.ndarray]
"""Positions and weights, a row for each output."""


def _weighted(taps: Value, weights: np.ndarray) -> Value:
    """A tap of weight zero only fills its row, and must not spread an infinity."""
    spread = hlo.broadcast_in_dim(hlo.constant(weights, taps.dtype), taps.shape, [0, 1])
    return hlo.where(hlo.eq(spread, 0), 0, taps * spread)


def _resample(x: Value, tables: Sequence[Table]) -> Value:
    for axis, (positions, weights) in enumerate(tables, x.ndim - len(tables)):
        taps = hlo.take(x, [hlo.constant(positions, hlo.i64)], [axis])
        y = hlo.squeeze(taps, 1) if np.all(weights == 1) and weights.shape[1] == 1 else None
        y = hlo.reduce_sum(_weighted(taps, weights), [1]) if y is None else y
        x = hlo.move_axis(y, 0, axis)
    return x


def _resample_backward(grad: Value, shape: Sequence[Dim], tables: Sequence[Table]) -> Value:
    for axis, (positions, weights) in enumerate(tables, grad.ndim - len(tables)):
        rows = hlo.unsqueeze(hlo.move_axis(grad, axis, 0), 1)
        taps = hlo.broadcast_to(rows, [*weights.shape, *rows.shape[2:]])
        zeros = hlo.full(hlo.replaced(grad.shape, axis, shape[axis]), 0, grad.dtype)
        index = hlo.constant(positions, hlo.i64)
        grad = hlo.put(zeros, [index], [axis], _weighted(taps, weights), "add")
    return grad


def _triangle(distance: Any) -> Any:
    return np.maximum(1 - abs(distance), 0)


def cubic_near(distance: Any, a: float) -> Any:
    """Keys' cubic kernel up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """Keys' cubic kernel from 1 to 2."""
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic(distance: Any, a: float) -> Any:
    d = abs(distance)
    return np.where(d < 1, cubic_near(d, a), np.where(d < 2, cubic_far(d, a), 0))


@dataclass(frozen=True)
class _Filter:
    radius: int
    """0 for the nearest neighbour, 1 for linear and 2 for cubic interpolation."""
    exact: bool = False
    antialias: bool = False


def _interpolation(
    kind: _Filter, old: int, new: int, align_corners: bool, factor: float | None, real: Any
) -> Table:
    """Coordinates are computed in the precision `real`, so that they round as torch's do."""
    outputs = np.arange(new, dtype=real)[:, None]
    if align_corners:
        scale = real(old - 1) / real(new - 1) if new > 1 else real(0)
    else:
        scale = real(1 / factor) if factor else real(old) / real(new)
    radius = kind.radius
    if not radius:
        nearest = np.floor((outputs + kind.exact * real(0.5)) * scale)
        return np.minimum(nearest, old - 1), np.ones((new, 1))
    if kind.antialias:
        stretch, centres = max(scale, 1), scale * (outputs + 0.5)
        first = np.maximum(np.trunc(centres - radius * stretch + 0.5), 0)
        end = np.minimum(np.trunc(centres + radius * stretch + 0.5), old)
        positions = first + np.arange(2 * math.ceil(radius * stretch) + 1)
        distances = (positions - centres + 0.5) / stretch
        weights = _cubic(distances, -0.5) if radius == 2 else _triangle(distances)
        weights = weights * (positions < end)
        totals = weights.sum(1, keepdims=True)
        return np.minimum(positions, old - 1), weights / np.where(totals, totals, 1)
    centres = scale * outputs if align_corners else scale * (outputs + 0.5) - 0.5
    if radius == 1:
        centres = outputs if old == new else np.maximum(centres, 0)
    positions = np.floor(centres) + np.arange(1 - radius, radius + 1)
    weights = _cubic(positions - centres, -0.75) if radius == 2 else _triangle(positions - centres)
    return np.clip(positions, 0, old - 1), weights


def _interpolations(
    kind: _Filter, op: Op, old: Sequence[Dim], new: Sequence[Dim], options: Sequence[Any]
) -> list[Table]:
    require(op.dtype.is_float, "torch interpolates integers in fixed point")
    align_corners, *factors = options if kind.radius else (False, *options)
    real = np.float64 if op.dtype is hlo.f64 else np.float32
    return [
        _interpolation(kind, int(a), int(b), align_corners, factor, real)
        for a, b, factor in zip(old[2:], new[2:], factors, strict=True)
    ]


def interpolate(kind: _Filter, op: Op, x: Value, size: Sequence[Dim], *options: Any) -> Value:
    return _resample(hlo.widen(x), _interpolations(kind, op, x.shape, op.shape, options))


def interpolate_backward(
    kind: _Filter,
    op: Op,
    grad: Value,
    size: Sequence[Dim],
    input_size: Sequence[Dim],
    *options: Any,
) -> Value:
    tables = _interpolations(kind, op, op.shape, grad.shape, options)
    return _resample_backward(hlo.widen(grad), op.shape, tables)


_FILTERS = {
    **{f"upsample_nearest{n}d": _Filter(0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _Filter(0, exact=True) for n in (1, 2, 3)},
    **{f"upsample_{kind}": _Filter(1) for kind in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": _Filter(2),
    "_upsample_bilinear2d_aa": _Filter(1, antialias=True),
    "_upsample_bicubic2d_aa": _Filter(2, antialias=True),
}
for _name, _kind in _FILTERS.items():
    rule(getattr(aten, _name).default)(functools.partial(interpolate, _kind))
    rule(getattr(aten, f"{_name}_backward").default)(functools.partial(interpolate_backward, _kind))


def adaptive_windows(old: Dim, new: Dim) -> Table:
    """A window shorter than the longest repeats its last position, with weight zero."""
    old, new = int(old), int(new)
    outputs = np.arange(new)[:, None]
    first, end = outputs * old // new, -(-(outputs + 1) * old // new)
    positions = first + np.arange((end - first).max())
    return np.minimum(positions, end - 1), (positions < end) / (end - first)


def _adaptive_rank(op: Op, x: Value) -> int:
    require(x.dtype.is_float and 0 not in x.extent, "its operand is empty, or not of floats")
    return traits.of(op.operator).spatial_axes


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(op: Op, x: Value, size: Sequence[Dim]) -> Value:
    rank = _adaptive_rank(op, x)
    x, pairs = hlo.widen(x), list(zip(x.shape[-rank:], op.shape[-rank:], strict=True))
    if all(sizes.same(old % new, 0) for old, new in pairs):
        split = [dim for old, new in pairs for dim in (new, old // new)]
        blocks = hlo.reshape(x, [*x.shape[:-rank], *split])
        return numerics.mean(blocks, range(x.ndim - rank + 1, blocks.ndim, 2))
    return _resample(x, [adaptive_windows(*pair) for pair in pairs])


@rule(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_average_backward(op: Op, grad: Value, x: Value) -> Value:
    rank = _adaptive_rank(op, grad)
    tables = list(map(adaptive_windows, op.shape[-rank:], grad.shape[-rank:]))
    return _resample_backward(hlo.widen(grad), op.shape, tables)


def _edge_sources(replicates: bool, before: Dim, old: Dim, new: Dim) -> Value:
    position = hlo.iota([new], 0) - before
    if replicates:
        return hlo.clamp(position, 0, old - 1)
    return (old - 1) - hlo.absolute((old - 1) - hlo.absolute(position))


def pad_from_edges(replicates: bool, op: Op, x: Value, widths: Sequence[Dim]) -> Value:
    require(x.dtype is not hlo.pred, "its operand is boolean")
    for axis, before in zip(reversed(range(x.ndim)), widths[::2], strict=False):
        sources = _edge_sources(replicates, before, x.shape[axis], op.shape[axis])
        # Plain gathers fuse with each other, and with the arithmetic of their indices.
        x = hlo.move_axis(hlo.take.portable(x, [sources], [axis]), 0, axis)
    return x


def pad_from_edges_backward(
    replicates: bool, op: Op, grad: Value, x: Value, widths: Sequence[Dim]
) -> Value:
    grad, axes = hlo.widen(grad), reversed(range(x.ndim))
    for axis, before, after in zip(axes, widths[::2], widths[1::2], strict=False):
        if isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0:
            grad = _fold_margins(replicates, grad, axis, before, x.shape[axis], after)
        else:
            sources = _edge_sources(replicates, before, x.shape[axis], grad.shape[axis])
            zeros = hlo.full(hlo.replaced(grad.shape, axis, x.shape[axis]), 0, grad.dtype)
            grad = hlo.put(zeros, [sources], [axis], hlo.move_axis(grad, axis, 0), "add")
    return grad


def _fold_margins(
    replicates: bool, grad: Value, axis: int, before: Dim, length: Dim, after: Dim
) -> Value:
    """Add each margin's gradient to the elements that it copied: far less work than a scatter."""
    if order := shapes.physical_order([grad]):
        grad, axis = hlo.transpose(grad, order), order.index(axis)
        return shapes.untranspose(
            _fold_margins(replicates, grad, axis, before, length, after), order
        )
    inner = hlo.narrow(grad, axis, before, length)
    for start, width, is_first in ((0, before, True), (before + length, after, False)):
        if not width:
            continue
        margin = hlo.narrow(grad, axis, start, width)
        if replicates:
            margin, place = hlo.reduce_sum(margin, [axis], True), 0 if is_first else length - 1
        else:
            margin, place = hlo.reverse(margin, [axis]), 1 if is_first else length - 1 - width
        total = hlo.narrow(inner, axis, place, margin.shape[axis]) + margin
        inner = hlo.update_slice(inner, axis, place, hlo.barrier(total)[0])
    return inner


for _mode, _replicates in (("reflection", False), ("replication", True)):
    for _suffix, _pad in (("", pad_from_edges), ("_backward", pad_from_edges_backward)):
        _ops = [getattr(aten, f"{_mode}_pad{n}d{_suffix}").default for n in (1, 2, 3)]
        rule(*_ops)(functools.partial(_pad, _replicates))
