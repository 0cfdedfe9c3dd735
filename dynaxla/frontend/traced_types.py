"""The Plan's types for the fake tensors and symbolic numbers that torch traced."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla.compat import symbolic
from dynaxla.ir import sizes
from dynaxla.ir.plan import TensorType
from dynaxla.ir.sizes import Dim

_NUMBER_TYPES = (
    (bool, bool | torch.SymBool),
    (int, int | torch.SymInt),
    (float, float | torch.SymFloat),
)


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _physical_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Axes by falling stride. Those whose stride says nothing stay where they are."""
    telling = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis] > 0]
    ranked = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in telling else axis for axis in range(len(shape)))


def _is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    expected = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True


def size_of(number: Any, known: Mapping[str, Dim]) -> Dim | None:
    """`number` in terms of the `known` symbols, if it can be put so."""
    try:
        return symbolic.to_size(number, known)
    except symbolic.Untranslatable:
        return None


def type_of(
    value: Any, known: Mapping[str, Dim], samples: Mapping[str, int]
) -> TensorType | type | None:
    """The order of the axes in memory is the one that they have at the `samples`."""
    if not is_strided(value):
        return next((t for t, kinds in _NUMBER_TYPES if isinstance(value, kinds)), None)
    try:
        shape = tuple(symbolic.to_size(size, known) for size in value.shape)
    except symbolic.Untranslatable:
        return None
    device = str(value.device)
    try:
        strides = tuple(symbolic.to_size(stride, known) for stride in value.stride())
    except symbolic.Untranslatable:
        return TensorType(value.dtype, shape, device, tuple(range(len(shape))), dense=False)
    offset = size_of(value.storage_offset(), known)
    lengths, steps = ([sizes.substitute(dim, samples) for dim in dims] for dims in (shape, strides))
    order = _physical_order(lengths, steps)
    dense = sizes.same(offset, 0) and _is_dense(lengths, steps, order)
    return TensorType(
        value.dtype, shape, device, order, strides, 0 if offset is None else offset, dense
    )
