"""Constants and data movement on whole buffers, with no regard for padding."""

import math
from collections.abc import Sequence

import numpy as np

from dynaxla.hlo import dtypes
from dynaxla.hlo.attributes import GatherDimensions
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Number, Value, emit
from dynaxla.ir.sizes import Dim

_NUMPY_KINDS = {"signed": "i", "unsigned": "u", "float": "f", "complex": "c"}


def _numpy_type(dtype: DType) -> str:
    return f"<{_NUMPY_KINDS[dtype.kind]}{dtype.bits // 8}"


def constant(value: Number | Sequence[Number] | np.ndarray, dtype: DType) -> Value:
    """A scalar, or a table of numbers. Integers wrap around, as they do in torch."""
    if dtype.widened is not dtype:
        wide = constant(value, dtypes.f32)
        return emit("convert", [wide], wide.shape, dtype)
    if isinstance(value, int) and dtype.is_integer:
        value %= 2**64
    with np.errstate(all="ignore"):
        data = np.asarray(value).astype(bool if dtype is dtypes.pred else _numpy_type(dtype))
    return emit("constant", [], data.shape, dtype, {"value": data})


def broadcast(x: Value, shape: Sequence[Dim], dims: Sequence[int]) -> Value:
    if x.op.name == "broadcast_in_dim":
        inner = x.op.attributes["broadcast_dimensions"]
        x, dims = x.op.operands[0], [dims[axis] for axis in inner]
    return emit("broadcast_in_dim", [x], shape, x.dtype, {"broadcast_dimensions": tuple(dims)})


def iota(length: int, dtype: DType) -> Value:
    return emit("iota", [], [length], dtype, {"iota_dimension": 0})


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    source = x.op.operands[0] if x.op.name == "reshape" else x
    extent = Value(x.op, 0, shape, x.dtype).extent
    assert math.prod(extent) == x.volume, f"cannot reshape {x} to {shape}"
    if extent == source.extent:
        return source.labelled(shape)
    return emit("reshape", [source], shape, x.dtype)


def slice_axis(x: Value, axis: int, start: int, length: Dim, step: int = 1) -> Value:
    """Take as many elements as `length` has capacity for."""
    shape = replaced(x.shape, axis, length)
    extent = Value(x.op, 0, shape, x.dtype).extent
    if extent == x.extent:
        return x.labelled(shape)
    start = start if extent[axis] else 0
    # Given a step and one element to take, XLA's SPMD partitioner may take the wrong one.
    step = step if extent[axis] > 1 else 1
    limit = start + max((extent[axis] - 1) * step + 1, 0)
    attributes = {
        "start_indices": tuple(replaced([0] * x.ndim, axis, start)),
        "limit_indices": tuple(replaced(x.extent, axis, limit)),
        "strides": tuple(replaced([1] * x.ndim, axis, step)),
    }
    return emit("slice", [x], shape, x.dtype, attributes)


def pad(x: Value, fill: Value, widths: Sequence[tuple[int, int, int]]) -> Value:
    """Pad each axis by (before, after, between); axes left alone keep their true size."""
    if not any(map(any, widths)):
        return x
    shape = [
        low + high + n + max(n - 1, 0) * between if low or high or between else dim
        for dim, n, (low, high, between) in zip(x.shape, x.extent, widths, strict=True)
    ]
    if any(min(low, high) < 0 for low, high, _ in widths):
        # XLA's SPMD partitioner fails on negative widths, so they become slices.
        x = pad(x, fill, [(max(low, 0), max(high, 0), gap) for low, high, gap in widths])
        for axis, (low, high, _) in enumerate(widths):
            if min(low, high) < 0:
                x = slice_axis(x, axis, max(-low, 0), shape[axis])
        return x
    lows, highs, gaps = zip(*widths, strict=True)
    attributes = {"edge_padding_low": lows, "edge_padding_high": highs, "interior_padding": gaps}
    return emit("pad", [x, fill], shape, x.dtype, attributes)


def grow(x: Value, axis: int, length: int) -> Value:
    """Make the buffer at least `length` long on `axis`."""
    extra = max(length - x.extent[axis], 0)
    widths = replaced([(0, 0, 0)] * x.ndim, axis, (0, extra, 0))
    return pad(x, constant(0, x.dtype), widths)


def gather_axis(x: Value, axis: int, positions: Value) -> Value:
    """Pick buffer positions along one axis; those out of range are clamped."""
    shape = replaced(x.shape, axis, positions.shape[0])
    if 0 in x.extent:
        return broadcast(constant(0, x.dtype), shape, [])
    attributes = {
        "dimension_numbers": gather_dimensions(x.ndim, axis),
        "slice_sizes": tuple(replaced(x.extent, axis, 1)),
    }
    return emit("gather", [x, positions], shape, x.dtype, attributes)


def gather_dimensions(rank: int, axis: int) -> GatherDimensions:
    """Those of `gather_axis`."""
    kept = tuple(other for other in range(rank) if other != axis)
    return GatherDimensions(kept, (axis,), (axis,), 1)


def replaced(items: Sequence, position: int, item: object) -> list:
    """A copy of `items` with one of them replaced."""
    result = list(items)
    result[position] = item
    return result
