"""Tensors into XLA and out again, by DLPack.

XLA checks only the byte size of an argument, so it is always given a dense buffer with the axes
in the order that the executable expects. No import of a tensor outlives its call: the memory behind
it can be moved or freed at any time in between.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.compat import xla
from dynaxla.compat.tensors import from_dlpack, to_dlpack
from dynaxla.ir import sizes
from dynaxla.ir.layout import dense_strides
from dynaxla.ir.plan import TensorType
from dynaxla.ir.sizes import Dim
from dynaxla.runtime import cuda

Importer = Callable[[Any], xla.Buffer]
Exporter = Callable[[xla.Buffer], torch.Tensor]

allocate_padded: Callable[..., torch.Tensor] = torch.empty
"""Padding is left as it is found. Tests put NaN and wild indices there."""


def to_buffer(tensor: torch.Tensor, device: xla.Device) -> xla.Buffer:
    if device.platform != "cpu":
        tensor = cuda.importable(tensor, device)
    return xla.buffer_from_dlpack(to_dlpack(tensor), device, None)


def to_tensor(buffer: xla.Buffer) -> torch.Tensor:
    return from_dlpack(xla.buffer_to_dlpack(buffer))


def number_importer(dtype: torch.dtype, name: str, device: xla.Device) -> Importer:
    return lambda number: to_buffer(torch.tensor(number, dtype=dtype, device=name), device)


def _shape_and_extent(
    type_: TensorType, values: Mapping[str, int], padded: Mapping[str, Dim]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = tuple(sizes.substitute(dim, values) for dim in type_.shape)
    return shape, tuple(hlo.capacity(sizes.substitute(dim, padded)) for dim in type_.shape)


def importer(
    type_: TensorType, values: Mapping[str, int], padded: Mapping[str, Dim], device: xla.Device
) -> Importer:
    """`values` has each symbol's true value, `padded` the size that the executable has for it."""
    shape, extent = _shape_and_extent(type_, values, padded)
    order, dtype = type_.order, type_.dtype
    stored_extent, strides = [extent[axis] for axis in order], dense_strides(extent, order)
    import_dlpack = xla.buffer_from_dlpack

    def pad(tensor: torch.Tensor) -> xla.Buffer:
        stored = allocate_padded(stored_extent, dtype=dtype, device=type_.device)
        stored.as_strided(shape, strides).copy_(tensor)
        return to_buffer(stored, device)

    def permute(tensor: torch.Tensor) -> xla.Buffer:
        # Dynamo traces a draw of Python's `random` as float32, and passes it as float64.
        plain = tensor.to(dtype).resolve_conj().resolve_neg()
        return to_buffer(plain.permute(order).contiguous(), device)

    def share(tensor: torch.Tensor) -> xla.Buffer:
        if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
            return import_dlpack(to_dlpack(tensor), device, None)
        return permute(tensor)

    if shape != extent:
        return pad
    as_it_is = list(order) == sorted(order) and not dtype.is_complex and device.platform == "cpu"
    return share if as_it_is else permute


def exporter(type_: TensorType, values: Mapping[str, int], padded: Mapping[str, Dim]) -> Exporter:
    """The tensor gets its true sizes and its traced strides, and is never a view."""
    shape, extent = _shape_and_extent(type_, values, padded)
    stored_strides = dense_strides(extent, type_.order)
    strides = dense_strides(shape, type_.order)
    if type_.strides is not None:
        strides = tuple(sizes.substitute(stride, values) for stride in type_.strides)
    offset = sizes.substitute(type_.offset, values)

    def restride(buffer: xla.Buffer) -> torch.Tensor:
        return to_tensor(buffer).as_strided_(shape, strides)

    def copy(buffer: xla.Buffer) -> torch.Tensor:
        stored = to_tensor(buffer)
        if offset:
            span = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + 1
            result = stored.new_zeros(offset + max(span, 0)).as_strided_(shape, strides, offset)
        else:
            result = stored.new_empty_strided(shape, strides)
        if repeats:
            result.as_strided(distinct, strides).copy_(stored.as_strided(distinct, stored_strides))
            return result
        return result.copy_(stored.as_strided(shape, stored_strides))

    distinct = tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))
    repeats = distinct != shape
    agree = all(n == 1 or a == b for n, a, b in zip(shape, strides, stored_strides, strict=True))
    if shape != extent or offset or not agree or 0 in shape:
        return copy
    in_order = list(type_.order) == sorted(type_.order)
    return to_tensor if in_order and strides == stored_strides and 1 not in shape else restride
