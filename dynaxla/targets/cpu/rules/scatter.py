"""Faster scatters. XLA:CPU stores all the coordinates, and applies one update after another."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value, indexing, shapes
from dynaxla.lowering.storing import stored

# Transposing pays if a row fills a vector register, and the tensor is large enough.
_SHORTEST_ROW = 8
_FEWEST_ELEMENTS = 8192


@indexing.put.on("cpu")
def put_whole_rows(
    x: Value,
    indices: Sequence[Value],
    along: Sequence[int],
    updates: Value,
    combiner: hlo.Combiner | None = None,
) -> Value:
    """For a dense scatter along the minor axis: transpose, so that each update is a whole row."""
    others = [axis for axis in range(x.ndim) if axis not in along]
    row, size = math.prod(x.extent[axis] for axis in others), x.volume
    writes = math.prod(hlo.broadcast_all(*indices)[0].extent) * row
    if x.ndim - 1 not in along or row < _SHORTEST_ROW or not _FEWEST_ELEMENTS <= size <= writes:
        return indexing.put.portable(x, indices, along, updates, combiner)
    order = [*along, *others]
    rows, updates = stored(hlo.transpose(x, order)), stored(updates)
    written = indexing.put.portable(rows, indices, range(len(along)), updates, combiner)
    return shapes.untranspose(stored(written), order)


@indexing.put_along_buffer.on("cpu")
def put_by_flat_index(
    x: Value, index: Value, axis: int, updates: Value, combiner: hlo.Combiner | None
) -> Value:
    size, count = x.volume, index.volume
    if not 0 < size < 2**31:
        return indexing.put_along_buffer.portable(x, index, axis, updates, combiner)
    place = hlo.as_value(0, hlo.i32)
    for other, length in enumerate(x.extent):
        coordinate = index if other == axis else hlo.iota(index.shape, other, hlo.i32)
        place = place * length + hlo.convert(coordinate, hlo.i32)
    place = hlo.where((index >= 0) & (index < x.extent[axis]), place, -1)
    # The barrier keeps the loop that computes the places from dividing to find its indices.
    place, updates = (hlo.reshape(value, [count]) for value in (*hlo.barrier(place), updates))
    return hlo.reshape(hlo.put(hlo.reshape(x, [size]), [place], [0], updates, combiner), x.extent)
