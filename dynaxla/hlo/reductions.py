"""Ops that combine elements along axes. Padding is first replaced by the identity."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Literal, TypeAlias

from dynaxla.hlo import dtypes, padding, shapes, static
from dynaxla.hlo.dots import einsum
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.elementwise import bitcast, elementwise, eq, is_nan, where
from dynaxla.hlo.graph import Block, Value, builder, emit, emit_many, int_array, int_pairs, region
from dynaxla.hlo.static import replaced
from dynaxla.ir.sizes import Dim, Size

Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]

# Along the minor axis each vector lane has a total of its own.
_LONGEST_MINOR_RUN = 4096
_LONGEST_MAJOR_RUN = 512


def identity(combiner: Combiner, dtype: DType) -> Value:
    values = {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}
    return static.constant(values[combiner], dtype)


def combiner_region(combiner: Combiner, dtype: DType) -> Block:
    return region([((), dtype)] * 2, lambda a, b: elementwise(combiner, a, b))


def reduce_many(
    values: Sequence[Value],
    identities: Sequence[Value],
    along: Iterable[int],
    combine: Callable[..., Value | Sequence[Value]],
    keepdim: bool = False,
) -> list[Value]:
    """Reduce several values at once. `combine` takes one scalar of each, then another of each."""
    values = shapes.broadcast_all(*values)
    shape = values[0].shape
    along = sorted({axis % len(shape) for axis in along})
    if not along:
        return list(values)
    masked = [padding.mask(x, along, fill) for x, fill in zip(values, identities, strict=True)]
    kept = [dim for axis, dim in enumerate(shape) if axis not in along]
    body = region([((), x.dtype) for x in values] * 2, combine)
    types = [(kept, x.dtype) for x in values]
    attributes = f"dimensions = {int_array(along)}"
    results = emit_many("reduce", [*masked, *identities], types, attributes, [body])
    if keepdim:
        ones = [1 if axis in along else dim for axis, dim in enumerate(shape)]
        return [static.reshape(result, ones) for result in results]
    return results


def reduce(x: Value, along: Iterable[int], combiner: Combiner, keepdim: bool = False) -> Value:
    along = sorted({axis % x.ndim for axis in along})
    if not along:
        return x
    shape = [1 if a in along else dim for a, dim in enumerate(x.shape) if keepdim or a not in along]
    x = padding.mask(x, along, identity(combiner, x.dtype)).buffer
    if builder().platform != "cpu" or 0 in x.extent:
        return static.reshape(_reduce_at_once(x, along, combiner), shape)
    # Work in the order of memory, where a run of neighbouring axes is one axis.
    stored = list(x.op.detail) if x.op.name == "transpose" else list(range(x.ndim))
    x = shapes.transpose(x, [stored.index(axis) for axis in range(x.ndim)])
    kept = [stored[axis] for axis in range(x.ndim) if axis not in along]
    kept_extent = [x.extent[axis] for axis in sorted(kept)]
    long = [(axis not in kept, n) for axis, n in enumerate(x.extent) if n > 1]
    runs = [(key, math.prod(n for _, n in run)) for key, run in groupby(long, lambda p: p[0])]
    x = static.reshape(x, [length for _, length in runs])
    for axis in reversed(range(len(runs))):
        if runs[axis][0]:
            x = _reduce_axis(x, axis, combiner)
    x = shapes.transpose(static.reshape(x, kept_extent), [sorted(kept).index(a) for a in kept])
    return static.reshape(x, shape)


def _reduce_at_once(x: Value, along: Sequence[int], combiner: Combiner) -> Value:
    start = identity(combiner, x.dtype)
    return reduce_many([x], [start], along, lambda a, b: elementwise(combiner, a, b))[0]


def _reduce_axis(x: Value, axis: int, combiner: Combiner) -> Value:
    """XLA:CPU keeps one running total, which drifts on a long axis and is slow on a major one."""
    length = x.extent[axis]
    longest = _LONGEST_MINOR_RUN if axis == x.ndim - 1 else _LONGEST_MAJOR_RUN
    if length > longest:
        run = next((n for n in range(longest, longest // 16, -1) if length % n == 0), longest)
        whole = static.slice_axis(x, axis, 0, length - length % run)
        pieces = static.reshape(
            whole, [*x.extent[:axis], length // run, run, *x.extent[axis + 1 :]]
        )
        partial = _reduce_axis(pieces, axis + 1, combiner)
        # Without the barrier XLA merges the two reductions again.
        partial = emit("optimization_barrier", [partial], partial.shape, partial.dtype)
        total = _reduce_axis(partial, axis, combiner)
        if length % run:
            rest = static.slice_axis(x, axis, length - length % run, length % run)
            total = elementwise(combiner, total, _reduce_axis(rest, axis, combiner))
        return total
    if combiner == "add" and x.dtype is dtypes.f32 and axis < x.ndim - 1 and length >= 16:
        before, after = math.prod(x.extent[:axis]), math.prod(x.extent[axis + 1 :])
        if after >= 8:
            rows = static.reshape(x, [before, length, after])
            total = einsum("bk,bkj->bj", shapes.full([before, length], 1, x.dtype), rows)
            return static.reshape(total, [*x.extent[:axis], *x.extent[axis + 1 :]])
    if combiner in ("maximum", "minimum") and x.dtype is dtypes.f32 and length >= 16:
        return _extreme_by_bits(x, axis, combiner)
    return _reduce_at_once(x, [axis], combiner)


def _extreme_by_bits(x: Value, axis: int, combiner: Combiner) -> Value:
    """Compare floats as integers, which vectorizes where a NaN-aware maximum does not."""

    def reorder(bits: Value) -> Value:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    winner = dtypes.i32.highest if combiner == "maximum" else dtypes.i32.lowest
    keys = where(is_nan(x), winner, reorder(bitcast(x, dtypes.i32)))
    return bitcast(reorder(_reduce_at_once(keys, [axis], combiner)), dtypes.f32)


def reduce_sum(x: Value, along: Iterable[int], keepdim: bool = False) -> Value:
    return reduce(x, along, "add", keepdim)


def reduce_max(x: Value, along: Iterable[int], keepdim: bool = False) -> Value:
    return reduce(x, along, "maximum", keepdim)


def reduce_min(x: Value, along: Iterable[int], keepdim: bool = False) -> Value:
    return reduce(x, along, "minimum", keepdim)


def reduce_window(
    x: Value,
    combiner: Combiner,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int] | None = None,
) -> Value:
    """Combine each window. All arguments cover every axis; `pads` adds the identity."""
    dilations = dilations or [1] * x.ndim
    start = identity(combiner, x.dtype)
    geometry = list(zip(window, strides, pads, dilations, strict=True))
    moving = [axis for axis, g in enumerate(geometry) if g[:3] != (1, 1, (0, 0))]
    x = padding.mask(padding.compact(x, moving), moving, start)
    shape, extent = list(x.shape), list(x.shape)
    for axis in moving:
        shape[axis] = window_count(x.shape[axis], *geometry[axis])
        extent[axis] = window_count(x.extent[axis], *geometry[axis])
    attributes = (
        f"window_dimensions = {int_array(window)}, window_strides = {int_array(strides)}, "
        f"window_dilations = {int_array(dilations)}, padding = {int_pairs(pads)}"
    )
    body = combiner_region(combiner, x.dtype)
    result = emit("reduce_window", [x, start], extent, x.dtype, attributes, [body])
    for axis in moving:
        result = padding.fit(result, axis, shape[axis])
    return result


def window_count(
    length: Dim, window: int, stride: int, pads: tuple[int, int], dilation: int
) -> Dim:
    count = (length + sum(pads) - (window - 1) * dilation - 1) // stride + 1
    return count if isinstance(count, Size) else max(count, 0)


def cumulative(x: Value, axis: int, combiner: Combiner) -> Value:
    """The inclusive scan along `axis`."""
    x = padding.compact(x, [axis])
    length = x.extent[axis]
    if length <= 1:
        return x
    window = replaced([1] * x.ndim, axis, length)
    pads = replaced([(0, 0)] * x.ndim, axis, (length - 1, 0))
    return reduce_window(x.buffer, combiner, window, [1] * x.ndim, pads).labelled(x.shape)


def sort(values: Sequence[Value], axis: int, precedes: Callable[..., Value]) -> list[Value]:
    """Sort `values` together, stably.

    `precedes` takes two scalars of the first value, then two of the next, and so on, and must be
    a strict weak order on any bits, for the padding of other axes is sorted too.
    """
    values = [padding.compact(x, [axis]) for x in shapes.broadcast_all(*values)]
    inside = padding.valid(values[0].shape, [axis])
    operands = values if inside is None else [*values, inside]

    def padding_last(*scalars: Value) -> Value:
        if inside is None:
            return precedes(*scalars)
        *own, left, right = scalars
        return where(eq(left, right), precedes(*own), left)

    body = region([((), x.dtype) for x in operands for _ in range(2)], padding_last)
    assert body.results[0].dtype is dtypes.pred
    types = [(x.shape, x.dtype) for x in operands]
    attributes = f"dimension = {axis % values[0].ndim} : i64, is_stable = true"
    return emit_many("sort", operands, types, attributes, [body])[: len(values)]
