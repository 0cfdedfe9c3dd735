"""Spare the transfer of a tensor that is where it was in an earlier call, as weights are.

What is kept is XLA's view of a range of addresses. It owns nothing, so the tensor can be freed,
swapped or moved at any time; it is no copy, so it cannot go stale; and it is used only in a call
that was given a tensor which fills just that range.
"""

import ctypes
from collections.abc import Callable, Collection, Sequence

import torch

from dynaxla.compat import xla
from dynaxla.compat.tensors import address_of, has_memory, is_like
from dynaxla.ir.plan import TensorType, Var
from dynaxla.runtime import transfer
from dynaxla.runtime.aten import Slots
from dynaxla.runtime.transfer import BufferSpec, Link, ToXla

# One graph may serve every layer of a model, each with weights of its own.
_MOST_WEIGHT_SETS = 256


def _is_fixed(var: Var) -> bool:
    if not isinstance(var.type, TensorType) or var.type.dtype.is_complex:
        return False
    return all(isinstance(dim, int) and dim > 0 for dim in var.type.shape)


def _view_of(tensor: torch.Tensor, type_: TensorType, link: Link) -> xla.Buffer | None:
    if not has_memory(tensor) or tensor.is_neg() or tensor.dtype is not type_.dtype:
        return None
    address, stored = address_of(tensor), tensor.permute(type_.order)
    if address % link.target.alignment or not stored.is_contiguous():
        return None
    memory = (ctypes.c_char * tensor.nbytes).from_address(address)
    buffer = link.to_buffer(torch.frombuffer(memory, dtype=type_.dtype).view(stored.shape))
    return buffer if buffer.unsafe_buffer_pointer() == address else None


def _checked_to_xla(type_: TensorType, link: Link) -> ToXla:
    """For an input of which nothing can be assumed, such as a saved tensor."""
    transfer_anew = transfer.to_xla(BufferSpec.of(type_, {}, {}), link)
    last_address = 0
    # One tuple, so that another thread never sees a view with another's address.
    kept: tuple[int, Callable[[torch.Tensor], bool], xla.Buffer] = (-1, bool, None)

    def to_xla(tensor: torch.Tensor) -> xla.Buffer:
        nonlocal last_address, kept
        try:
            address = address_of(tensor)
        except RuntimeError:
            return transfer_anew(tensor)
        kept_address, is_like_kept, view = kept
        if address == kept_address and is_like_kept(tensor):
            return view
        is_back = address == last_address and tensor.shape == type_.shape
        if is_back and (view := _view_of(tensor, type_, link)) is not None:
            kept = address, is_like(tensor), view
            return view
        last_address = address
        return transfer_anew(tensor)

    return to_xla


class SegmentInputs:
    """The inputs of fixed size. Of the `weights`, only the addresses are left to compare."""

    def __init__(self, inputs: Sequence[Var], weights: Collection[Var], link: Link) -> None:
        fixed = [var for var in inputs if link.target.alignment and _is_fixed(var)]
        weights = set(weights)
        positions = {var: position for position, var in enumerate(inputs)}
        self.weights = {var: positions[var] for var in fixed if var in weights}
        self.others = {v: _checked_to_xla(v.tensor, link) for v in fixed if v not in weights}
        self._link = link
        self._slots = [var.index for var in self.weights]
        self._to_xla = {
            var: transfer.to_xla(BufferSpec.of(var.tensor, {}, {}), link) for var in self.weights
        }
        self._unknown: tuple[list[xla.Buffer], list[Var]] = [None] * len(inputs), list(self.weights)
        self._known: dict[tuple[int, ...], tuple[list[xla.Buffer], list[Var]]] = {}

    def weight_buffers(self, slots: Slots) -> list[xla.Buffer]:
        if not self._slots:
            return self._unknown[0].copy()
        try:
            addresses = tuple(map(address_of, map(slots.__getitem__, self._slots)))
        except RuntimeError:
            raise transfer.NoMemory from None
        if (found := self._known.get(addresses)) is None:
            # Views cost more than transfers, so they wait until the addresses come again.
            if len(self._known) >= _MOST_WEIGHT_SETS:
                self._known.clear()
            found = self._known[addresses] = self._unknown
        elif found is self._unknown:
            found = self._known[addresses] = self._views(slots)
        buffers, without_view = found[0].copy(), found[1]
        for var in without_view:
            buffers[self.weights[var]] = self._to_xla[var](slots[var.index])
        return buffers

    def _views(self, slots: Slots) -> tuple[list[xla.Buffer], list[Var]]:
        views = self._unknown[0].copy()
        for var, position in self.weights.items():
            views[position] = _view_of(slots[var.index], var.tensor, self._link)
        return views, [var for var, position in self.weights.items() if views[position] is None]
