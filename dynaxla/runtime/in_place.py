"""Spare the transfer of a tensor that is where it was in an earlier call, as weights are.

What is kept is XLA's view of a range of addresses. It owns nothing, so the tensor can be freed,
swapped or moved between calls; it is no copy, so it cannot go stale; and it is used only in a call
that was given a tensor which starts there, and whose storage covers that range.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dynaxla.compat import xla
from dynaxla.compat.tensors import address_of, are_like, has_memory
from dynaxla.devices import Device, transfer
from dynaxla.devices.transfer import BufferSpec
from dynaxla.ir.plan import TensorType, Var
from dynaxla.runtime.operands import Feed, Operand, Slots
from dynaxla.runtime.weights.sharing import Sharing, note_slow

# One graph may serve every layer of a model, each with weights of its own.
_MOST_WEIGHT_SETS = 256

_storage_of = torch.Tensor.untyped_storage


def is_fixed(var: Var) -> bool:
    if not isinstance(var.type, TensorType) or var.type.dtype.is_complex:
        return False
    return all(isinstance(dim, int) and dim > 0 for dim in var.type.shape)


def can_view(spec: BufferSpec) -> bool:
    """Whether a tensor of these sizes can be a buffer as it lies."""
    is_whole = spec.shape == spec.extent and not spec.flat and not spec.dtype.is_complex
    return 0 not in spec.shape and (is_whole or transfer.pads_only_at_end(spec))


def _view_of(tensor: torch.Tensor, address: int, operand: Operand, device: Device) -> xla.Buffer:
    """None if XLA cannot read the tensor where it is."""
    spec = operand.spec
    if address % device.alignment or not has_memory(tensor) or tensor.is_neg():
        return None
    is_as_traced = tensor.dtype is spec.dtype and tensor.shape == spec.shape
    if not is_as_traced or not tensor.permute(spec.order).is_contiguous():
        return None
    memory = (ctypes.c_char * spec.nbytes).from_address(address)
    stored = [spec.extent[axis] for axis in spec.order]
    buffer = device.put(torch.frombuffer(memory, dtype=spec.dtype).view(stored))
    return buffer if buffer.unsafe_buffer_pointer() == address else None


def input_feed(operand: Operand, device: Device) -> Feed:
    """For one input, which gets a view when it comes twice from one address."""
    position, index, to_xla = operand.position, operand.var.index, operand.to_xla
    padded_bytes = operand.spec.nbytes if operand.spec.shape != operand.spec.extent else 0
    last_address = 0
    # Replaced as one tuple, so that no thread pairs a view with the wrong address.
    kept: tuple[int, Callable[..., bool], xla.Buffer] = (-1, bool, None)

    def feed(slots: Slots, buffers: list[xla.Buffer]) -> object:
        nonlocal last_address, kept
        tensor = slots[index]
        try:
            storage, address = _storage_of(tensor), address_of(tensor)
            if padded_bytes and (tensor.storage_offset() or storage.nbytes() < padded_bytes):
                address = 0
        except RuntimeError:
            storage, address = None, 0
        kept_address, fits, view = kept
        if address != kept_address or not fits(tensor):
            is_back, last_address = address and address == last_address, address
            view = _view_of(tensor, address, operand, device) if is_back else None
            if view is not None:
                kept = address, are_like(tensor), view
        # Holding the storage keeps the memory, unless another thread has just set `data`.
        is_held = view is not None and _storage_of(tensor) is storage
        buffers[position] = view if is_held else to_xla(tensor)
        return storage

    return feed


class _Views(NamedTuple):
    fit: Callable[..., bool]
    """Whether tensors at these addresses still have the same layouts."""
    by_position: list[tuple[int, xla.Buffer]]
    others: Sequence[Operand]


class Weights:
    """Feeds all weights of fixed size, whose views are found by one look-up of their addresses."""

    def __init__(self, operands: Sequence[Operand], device: Device, is_training: bool) -> None:
        self._operands, self._device, self._is_training = operands, device, is_training
        self._slots = [operand.var.index for operand in operands]
        self._known: dict[tuple[int, ...], _Views | None] = {}

    def feed(self, slots: Slots, buffers: list[xla.Buffer]) -> object:
        tensors = [*map(slots.__getitem__, self._slots)]
        held: tuple[Any, ...]
        try:
            # The storages keep the memory, even if another thread sets a tensor's `data`. No
            # Python runs within this one pass, so that they are those of the addresses.
            held = (*itertools.chain(map(address_of, tensors), map(_storage_of, tensors)),)
        except RuntimeError:
            self._transfer(self._operands, slots, buffers)
            return None
        views = self._known.get(addresses := held[: len(tensors)])
        if not (views and views.fit(*tensors)) and not (views := self._learn(addresses, tensors)):
            self._transfer(self._operands, slots, buffers)
            return None
        for position, view in views.by_position:
            buffers[position] = view
        if views.others:
            self._transfer(views.others, slots, buffers)
        return held

    def _learn(self, addresses: tuple[int, ...], tensors: list[torch.Tensor]) -> _Views | None:
        """Making views costs more than a transfer, so wait until the same addresses come twice."""
        if self._known.get(addresses, False) is not None:
            if len(self._known) >= _MOST_WEIGHT_SETS:
                self._known.clear()
            self._known[addresses] = None
            return None
        views = self._known[addresses] = self._views(addresses, tensors)
        return views

    def _views(self, addresses: tuple[int, ...], tensors: list[torch.Tensor]) -> _Views:
        views = _Views(are_like(*tensors), [], others := [])
        for tensor, address, operand in zip(tensors, addresses, self._operands, strict=True):
            if (view := _view_of(tensor, address, operand, self._device)) is None:
                others.append(operand)
            else:
                views.by_position.append((operand.position, view))
        return views

    def _transfer(
        self, operands: Sequence[Operand], slots: Slots, buffers: list[xla.Buffer]
    ) -> None:
        self._align(operands, slots)
        for position, var, _, to_xla in operands:
            buffers[position] = to_xla(slots[var.index])

    def _align(self, operands: Sequence[Operand], slots: Slots) -> None:
        """XLA copies what is not aligned, and weights mapped from a safetensors file rarely are."""
        sharing, alignment = Sharing(slots, self._is_training), self._device.alignment
        for _, var, spec, _ in operands:
            transfer.require_type(tensor := slots[var.index], spec)
            is_unaligned = has_memory(tensor) and address_of(tensor) % alignment
            if is_unaligned and not sharing.move(tensor, alignment):
                note_slow(var.name, "copied")
