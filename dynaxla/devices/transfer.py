"""Tensors into XLA and out again: their padding, their order of axes and their strides.

XLA checks only the byte size of an argument, so it is always given a dense buffer with the axes
in the order that the executable expects. No buffer made from a tensor outlives its call: the memory
behind it can be moved or freed at any time in between.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dynaxla import hlo
from dynaxla.compat import xla
from dynaxla.compat.pjrt import Sharding
from dynaxla.compat.tensors import has_memory, is_freed, is_lazy_zero
from dynaxla.devices.base import Device
from dynaxla.ir import layout, sizes
from dynaxla.ir.layout import dense_strides
from dynaxla.ir.plan import TensorType
from dynaxla.ir.sizes import Dim

ToXla = Callable[[Any], xla.Buffer]
FromXla = Callable[[xla.Buffer], torch.Tensor]

_PLAIN = (torch.Tensor, torch.nn.Parameter)

allocate_padded: Callable[..., torch.Tensor] = torch.empty
"""Padding is left as it is found. Tests put NaN and wild indices there."""


class Unreadable(Exception):
    """Only ATen can take the tensor: it has no plain memory, or not the type that was traced."""


class BufferSpec(NamedTuple):
    """A tensor of known sizes, and the buffer that stands for it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extent: tuple[int, ...]
    """The shape with its padding."""
    order: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """The tensor's; None if it is dense, in `order`."""
    offset: int = 0
    flat: bool = False
    """The buffer is [rows, last axis], with all its padding at the end."""
    sharding: Sharding = ()
    """How the buffer's axes are split over a mesh."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.extent) * self.dtype.itemsize

    @staticmethod
    def dense(tensor: torch.Tensor) -> "BufferSpec":
        """Row-major, and without padding."""
        shape = tuple(tensor.shape)
        return BufferSpec(tensor.dtype, shape, shape, tuple(range(len(shape))))

    @staticmethod
    def of(
        type_: TensorType, values: Mapping[str, int], padded: Mapping[str, Dim], flat: bool = False
    ) -> "BufferSpec":
        """`values` has each symbol's true value, `padded` the size that the executable has."""

        def known(dims: Sequence[Dim]) -> tuple[int, ...]:
            return tuple(sizes.substitute(dim, values) for dim in dims)

        stored = layout.as_rows(type_.shape) if flat else type_.shape
        extent = tuple(hlo.capacity(sizes.substitute(dim, padded)) for dim in stored)
        placed = BufferSpec(type_.dtype, known(type_.shape), extent, type_.order, flat=flat)
        if type_.strides is None or not sizes.symbols_of(*type_.strides, type_.offset) <= {*values}:
            return placed
        return placed._replace(strides=known(type_.strides), offset=known([type_.offset])[0])


def numbers_to_xla(dtype: torch.dtype, device: Device) -> ToXla:
    """For one Python number, or a list of them."""
    return lambda numbers: device.put(torch.tensor(numbers, dtype=dtype, device=device.home))


def require_type(tensor: torch.Tensor, spec: BufferSpec) -> None:
    """Dynamo checks only the identity of a tensor whose address is marked as static."""
    if tensor.dtype is not spec.dtype or tensor.shape != spec.shape:
        raise Unreadable


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    if has_memory(tensor):
        return tensor
    if is_lazy_zero(tensor) or (not tensor.numel() and type(tensor) in _PLAIN):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if is_freed(tensor):
        raise RuntimeError(f"the storage of an input of shape {list(tensor.shape)} has been freed")
    raise Unreadable


def pads_only_at_end(spec: BufferSpec) -> bool:
    is_row_major = list(spec.order) == sorted(spec.order) and not spec.dtype.is_complex
    return is_row_major and not spec.flat and spec.shape[1:] == spec.extent[1:]


def has_spare_room(tensor: torch.Tensor, spec: BufferSpec) -> bool:
    """Whether the tensor is the start of such a buffer as it lies."""
    if tensor.dtype is not spec.dtype or not has_memory(tensor) or tensor.is_neg():
        return False
    end = tensor.storage_offset() * tensor.itemsize + spec.nbytes
    return tensor.is_contiguous() and end <= tensor.untyped_storage().nbytes()


def _flat_to_xla(spec: BufferSpec, device: Device) -> ToXla:
    """Pad at the end. That copies nothing for an earlier result, whose storage has the room."""
    dtype, (rows, width), strides = spec.dtype, spec.extent, dense_strides(spec.shape)

    def extend(tensor: torch.Tensor) -> xla.Buffer:
        if has_spare_room(tensor, spec) and not tensor.storage_offset():
            return device.put(tensor.as_strided((rows, width), (width, 1)))
        stored = allocate_padded((rows, width), dtype=dtype, device=device.home)
        stored.as_strided(spec.shape, strides).copy_(_with_memory(tensor))
        return device.put(stored)

    return extend


def to_xla(spec: BufferSpec, device: Device) -> ToXla:
    if spec.flat:
        return _flat_to_xla(spec, device)
    dtype, shape, extent, order, *_, sharding = spec
    stored_extent, strides = [extent[axis] for axis in order], dense_strides(extent, order)

    def pad(tensor: torch.Tensor) -> xla.Buffer:
        stored = allocate_padded(stored_extent, dtype=dtype, device=device.home)
        stored.as_strided(shape, strides).copy_(_with_memory(tensor))
        return device.put(stored, sharding)

    def permute(tensor: torch.Tensor) -> xla.Buffer:
        plain = _with_memory(tensor).to(dtype).resolve_conj().resolve_neg()
        return device.put(plain.permute(order).contiguous(), sharding)

    def share(tensor: torch.Tensor) -> xla.Buffer:
        is_plain = tensor.dtype is dtype and has_memory(tensor) and not tensor.is_neg()
        if is_plain and tensor.is_contiguous():
            # The alias keeps the memory, even if another thread sets the tensor's `data`.
            return device.put(tensor.detach(), sharding)
        return permute(tensor)

    def extend(tensor: torch.Tensor) -> xla.Buffer:
        """Whatever follows a tensor in its storage will do as padding."""
        if has_spare_room(tensor, spec):
            return device.put(tensor.as_strided(stored_extent, dense_strides(stored_extent)))
        return pad(tensor)

    if shape != extent:
        return extend if pads_only_at_end(spec) and not device.is_remote else pad
    return share if list(order) == sorted(order) and not dtype.is_complex else permute


def from_xla(spec: BufferSpec, device: Device) -> FromXla:
    """The tensor gets its true sizes and its traced strides, and is never a view."""
    shape, extent, offset, to_tensor = spec.shape, spec.extent, spec.offset, device.get
    stored_strides = dense_strides(shape if spec.flat else extent, spec.order)
    strides = dense_strides(shape, spec.order) if spec.strides is None else spec.strides

    def restride(buffer: xla.Buffer) -> torch.Tensor:
        return to_tensor(buffer).as_strided_(shape, strides)

    if spec.flat:
        return restride

    def copy(buffer: xla.Buffer) -> torch.Tensor:
        stored = to_tensor(buffer)
        if offset or span > math.prod(distinct) > 0:
            # Saving a tensor writes its whole storage, so the gaps must not hold stray memory.
            result = stored.new_zeros(offset + max(span, 0)).as_strided_(shape, strides, offset)
        else:
            result = stored.new_empty_strided(shape, strides)
        if repeats:
            result.as_strided(distinct, strides).copy_(stored.as_strided(distinct, stored_strides))
            return result
        return result.copy_(stored.as_strided(shape, stored_strides))

    distinct = tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))
    repeats = distinct != shape
    span = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + 1
    agree = all(n == 1 or a == b for n, a, b in zip(shape, strides, stored_strides, strict=True))
    if shape != extent or offset or not agree or 0 in shape:
        return copy
    in_order = list(spec.order) == sorted(spec.order)
    return to_tensor if in_order and strides == stored_strides and 1 not in shape else restride
