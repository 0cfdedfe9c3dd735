"""Ops that combine elements along axes. Padding is first replaced by the identity."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

from dynaxla.hlo import dtypes, padding, shapes, static
from dynaxla.hlo.attributes import int_pairs
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.elementwise import bitcast, elementwise, eq, is_nan, where
from dynaxla.hlo.graph import Block, Value, emit, emit_many, region
from dynaxla.hlo.overrides import overridable
from dynaxla.hlo.static import replaced
from dynaxla.ir.sizes import Dim, Size

Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]


def identity(combiner: Combiner, dtype: DType) -> Value:
    values = {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}
    return static.constant(values[combiner], dtype)


def combiner_region(combiner: Combiner, dtype: DType) -> Block:
    return region([((), dtype)] * 2, lambda a, b: elementwise(combiner, a, b))


def _flip_negatives(bits: Value) -> Value:
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.highest)


def to_keys(x: Value, combiner: Combiner) -> Value:
    """Integers in the order of the float32 or float64 `x`. A NaN's key wins under `combiner`."""
    dtype = dtypes.i32 if x.dtype is dtypes.f32 else dtypes.i64
    winner = dtype.highest if combiner == "maximum" else dtype.lowest
    return where(is_nan(x), winner, _flip_negatives(bitcast(x, dtype)))


def from_keys(keys: Value) -> Value:
    return bitcast(_flip_negatives(keys), dtypes.f32 if keys.dtype is dtypes.i32 else dtypes.f64)


def reduce_with(
    x: Value, start: Value, along: Iterable[int], combine: Callable[[Value, Value], Value]
) -> Value:
    """The op itself, which no target replaces. `start` is the identity of `combine`."""
    along = sorted({axis % x.ndim for axis in along})
    if not along:
        return x
    operands = [padding.mask(x, along, start), start]
    kept = [dim for axis, dim in enumerate(x.shape) if axis not in along]
    body = region([((), x.dtype)] * 2, combine)
    return emit("reduce", operands, kept, x.dtype, {"dimensions": tuple(along)}, [body])


def reduce(x: Value, along: Iterable[int], combiner: Combiner, keepdim: bool = False) -> Value:
    along = sorted({axis % x.ndim for axis in along})
    if not along:
        return x
    shape = [1 if a in along else dim for a, dim in enumerate(x.shape) if keepdim or a not in along]
    x = padding.mask(x, along, identity(combiner, x.dtype)).buffer
    return static.reshape(reduce_buffer(x, along, combiner), shape)


@overridable
def reduce_buffer(x: Value, along: Sequence[int], combiner: Combiner) -> Value:
    start = identity(combiner, x.dtype)
    return reduce_with(x, start, along, lambda a, b: elementwise(combiner, a, b))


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
    attributes = {
        "window_dimensions": tuple(window),
        "window_strides": tuple(strides),
        "window_dilations": tuple(dilations),
        "padding": int_pairs(pads),
    }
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
    if x.extent[axis] <= 1:
        return x
    return scan_buffer(x.buffer, axis % x.ndim, combiner).labelled(x.shape)


@overridable
def scan_buffer(x: Value, axis: int, combiner: Combiner) -> Value:
    length = x.extent[axis]
    window = replaced([1] * x.ndim, axis, length)
    pads = replaced([(0, 0)] * x.ndim, axis, (length - 1, 0))
    return reduce_window(x, combiner, window, [1] * x.ndim, pads)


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
    attributes = {"dimension": axis % values[0].ndim, "is_stable": True}
    return emit_many("sort", operands, types, attributes, [body])[: len(values)]
