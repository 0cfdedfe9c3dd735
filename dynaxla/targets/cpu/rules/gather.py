"""Gathers along the minor axis, whose result XLA:CPU would build transposed and then copy."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value, indexing, shapes, static

# A smaller result is transposed within the first-level cache.
_FEWEST_ELEMENTS = 8192


def _offsets(index: Value, length: int, stride: int) -> Value:
    """Computed once for each distinct index, and not for each element that is read."""
    if index.op.name == "broadcast_in_dim":
        distinct = _offsets(index.op.operands[0].buffer, length, stride)
        return static.broadcast(distinct, index.shape, index.op.attributes["broadcast_dimensions"])
    return hlo.barrier(hlo.convert(hlo.clamp(index, 0, length - 1), hlo.i32) * stride)[0]


@indexing.take.on("cpu")
def take_in_memory_order(x: Value, indices: Sequence[Value], along: Sequence[int]) -> Value:
    """Read element by element, with the other axes leading, as they do in `x`."""
    others = [axis for axis in range(x.ndim) if axis not in along]
    indices = hlo.broadcast_all(*indices)
    count = indices[0].volume * math.prod(x.extent[axis] for axis in others)
    is_minor = x.ndim - 1 in along and shapes.physical_order([x]) is None
    if not (others and is_minor and count >= _FEWEST_ELEMENTS and 0 < x.volume < 2**31):
        return indexing.take.portable(x, indices, along)
    x = hlo.compact(x, along)
    shape = [*(x.shape[axis] for axis in others), *indices[0].shape]
    extent = [hlo.capacity(dim) for dim in shape]
    places = hlo.as_value(0, hlo.i32)
    for axis, index in zip(along, indices, strict=True):
        places = places + _offsets(index.buffer, x.extent[axis], math.prod(x.extent[axis + 1 :]))
    for position, axis in enumerate(others):
        places = places + hlo.iota(extent, position, hlo.i32) * math.prod(x.extent[axis + 1 :])
    vector = hlo.reshape(x.buffer, [x.volume])
    taken = indexing.take.portable(vector, [places], [0]).labelled(shape)
    return hlo.transpose(taken, [*range(len(others), len(shape)), *range(len(others))])
