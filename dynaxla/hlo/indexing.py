"""Gathers and scatters. Reads out of range are clamped and such writes dropped: check first."""

from collections.abc import Sequence

from dynaxla.hlo import dtypes, padding, shapes
from dynaxla.hlo.attributes import GatherDimensions, ScatterDimensions
from dynaxla.hlo.elementwise import convert
from dynaxla.hlo.graph import Value, emit, region
from dynaxla.hlo.overrides import overridable
from dynaxla.hlo.reductions import Combiner, combiner_region
from dynaxla.hlo.static import replaced


def _index_vectors(indices: Sequence[Value]) -> Value:
    dtype = dtypes.i32 if all(index.dtype is dtypes.i32 for index in indices) else dtypes.i64
    return shapes.stack(shapes.broadcast_all(*(convert(index, dtype) for index in indices)), -1)


@overridable
def take(x: Value, indices: Sequence[Value], along: Sequence[int]) -> Value:
    """Index the axes `along` at once. The indices' common shape leads, the other axes follow."""
    x = padding.compact(x, along)
    vectors = _index_vectors(indices)
    rank = vectors.ndim - 1
    shape = [*vectors.shape[:-1], *(dim for axis, dim in enumerate(x.shape) if axis not in along)]
    if 0 in x.extent:
        return shapes.full(shape, 0, x.dtype)
    window = [1 if axis in along else n for axis, n in enumerate(x.extent)]
    offsets = tuple(range(rank, len(shape)))
    numbers = GatherDimensions(offsets, tuple(sorted(along)), tuple(along), rank)
    attributes = {"dimension_numbers": numbers, "slice_sizes": tuple(window)}
    return emit("gather", [x, vectors], shape, x.dtype, attributes)


@overridable
def put(
    x: Value,
    indices: Sequence[Value],
    along: Sequence[int],
    updates: Value,
    combiner: Combiner | None = None,
) -> Value:
    """Write, or combine, `updates` where `take` would read. They broadcast to its shape."""
    x = padding.compact(x, along)
    vectors = _index_vectors(indices)
    rank = vectors.ndim - 1
    shape = [*vectors.shape[:-1], *(dim for axis, dim in enumerate(x.shape) if axis not in along)]
    if 0 in x.extent or 0 in vectors.extent:
        return x
    vectors = padding.mask(vectors, range(rank), -1)
    window = tuple(range(rank, len(shape)))
    numbers = ScatterDimensions(window, tuple(sorted(along)), tuple(along), rank)
    if combiner is None:
        body = region([((), x.dtype)] * 2, lambda old, new: new)
    else:
        body = combiner_region(combiner, x.dtype)
    operands = [x, vectors, shapes.conform(updates, shape)]
    return emit(
        "scatter", operands, x.shape, x.dtype, {"scatter_dimension_numbers": numbers}, [body]
    )


def _along_axis(x: Value, index: Value, axis: int) -> tuple[Value, Value]:
    """Lay `index` out as `x` on the other axes."""
    x = padding.compact(x, [axis])
    shape = replaced(x.shape, axis, index.shape[axis])
    return x, shapes.conform(convert(index, dtypes.i64), shape)


def _coordinates(index: Value, axis: int) -> list[Value]:
    return [index if a == axis else shapes.iota(index.shape, a) for a in range(index.ndim)]


def take_along(x: Value, index: Value, axis: int) -> Value:
    """Index `axis` element by element. On the other axes `index` has the sizes of `x`."""
    x, index = _along_axis(x, index, axis)
    picked = take(x.buffer, _coordinates(index.buffer, axis % x.ndim), range(x.ndim))
    return picked.labelled(index.shape)


def put_along(
    x: Value, index: Value, axis: int, updates: Value, combiner: Combiner | None = None
) -> Value:
    """Write, or combine, `updates` where `take_along` would read."""
    x, index = _along_axis(x, index, axis)
    updates = shapes.conform(updates, index.shape).buffer
    index = padding.mask(index, [axis], -1).buffer
    return put_along_buffer(x.buffer, index, axis % x.ndim, updates, combiner).labelled(x.shape)


@overridable
def put_along_buffer(
    x: Value, index: Value, axis: int, updates: Value, combiner: Combiner | None
) -> Value:
    return put(x, _coordinates(index, axis), range(x.ndim), updates, combiner)
