"""Spare the import of a tensor that is where it was in the last call, as weights are.

What is kept is XLA's view of a range of addresses. It owns nothing, so the tensor can be freed,
swapped or moved at any time; it is no copy, so it cannot go stale; and it is used only in a call
that was given a tensor which fills just that range.
"""

import ctypes

import torch

from dynaxla.compat import xla
from dynaxla.ir.plan import TensorType
from dynaxla.runtime import transfer
from dynaxla.runtime.weights import ALIGNMENT


def can_keep(type_: TensorType) -> bool:
    is_fixed = all(isinstance(dim, int) and dim > 0 for dim in type_.shape)
    return is_fixed and type_.device == "cpu" and not type_.dtype.is_complex


def _view_of(tensor: torch.Tensor, type_: TensorType, device: xla.Device) -> xla.Buffer | None:
    address, stored = tensor.data_ptr(), tensor.permute(type_.order)
    if not address or address % ALIGNMENT or not stored.is_contiguous():
        return None
    memory = (ctypes.c_char * tensor.nbytes).from_address(address)
    unowned = torch.frombuffer(memory, dtype=type_.dtype).view(stored.shape)
    buffer = transfer.to_buffer(unowned, device)
    return buffer if buffer.unsafe_buffer_pointer() == address else None


def importer(type_: TensorType, device: xla.Device) -> transfer.Importer:
    import_anew = transfer.importer(type_, {}, {}, device)
    shape, dtype = type_.shape, type_.dtype
    last_address = 0
    # One tuple, so that another thread never sees a view with another's address.
    kept: tuple[int, tuple[int, ...], xla.Buffer] = (-1, (), None)

    def import_tensor(tensor: torch.Tensor) -> xla.Buffer:
        nonlocal last_address, kept
        address, (kept_address, strides, view) = tensor.data_ptr(), kept
        if address != kept_address and address != last_address:
            last_address = address
        elif tensor.dtype is dtype and tensor.shape == shape and not tensor.is_neg():
            if address == kept_address and tensor.stride() == strides:
                return view
            if (view := _view_of(tensor, type_, device)) is not None:
                kept = address, tensor.stride(), view
                return view
        return import_anew(tensor)

    return import_tensor
