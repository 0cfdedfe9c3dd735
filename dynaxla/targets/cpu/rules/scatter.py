"""Scatters, which XLA:CPU runs one update after another, from stored coordinates."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value, indexing, shapes
from dynaxla.lowering.storing import stored

# An update should fill a vector register, and the tensor be worth two more loops.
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
    """Where each element is written about once or more, index the major axes and not the minor."""
    others = [axis for axis in range(x.ndim) if axis not in along]
    row, size = math.prod(x.extent[axis] for axis in others), math.prod(x.extent)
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
    size, count = math.prod(x.extent), math.prod(index.extent)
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
