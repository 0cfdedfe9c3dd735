"""Keep weights on a device from call to call, and upload one again when it has changed."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from dynaxla import events
from dynaxla.compat import xla
from dynaxla.compat.tensors import has_memory
from dynaxla.runtime import write_watch
from dynaxla.runtime.transfer import ToXla


class Upload(NamedTuple):
    """One input's way to its devices."""

    to_xla: ToXla
    order: tuple[int, ...]
    form: Hashable
    """All that its buffer depends on besides the tensor: dtype, padding and placement."""

    def key(self, tensor: torch.Tensor) -> Hashable:
        """The same for a weight and for its transpose, which a backward graph is given."""
        axes = tuple((tensor.size(axis), tensor.stride(axis)) for axis in self.order)
        return self.form, tensor.storage_offset(), axes


@dataclasses.dataclass(eq=False)
class _Copy:
    buffer: xla.Buffer
    watch: write_watch.Watch
    shape: torch.Size
    strides: tuple[int, ...]

    def is_of(self, tensor: torch.Tensor) -> bool:
        if tensor.shape != self.shape or tensor.stride() != self.strides:
            tensor = tensor.detach().as_strided(self.shape, self.strides)
        return self.watch.unchanged(tensor)


@dataclasses.dataclass(eq=False)
class _Place:
    """Shared by all graphs that read the weight, so that a new copy replaces the old for all."""

    copy: _Copy | None = None


_places: weakref.WeakKeyDictionary[
    torch.UntypedStorage, weakref.WeakValueDictionary[Hashable, _Place]
] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def find(tensor: torch.Tensor, upload: Upload) -> xla.Buffer | None:
    """The buffer that holds this tensor's values, if it is a resident weight or a view of one."""
    if not has_memory(tensor) or not (places := _places.get(tensor.untyped_storage())):
        return None
    copy = place.copy if (place := places.get(upload.key(tensor))) else None
    return copy.buffer if copy and copy.is_of(tensor) else None


class ResidentWeights:
    """A copy lasts while both the weight's storage and a graph that uses it do."""

    def __init__(self) -> None:
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, set[_Place]]
        self._held = weakref.WeakKeyDictionary()

    def _place(self, tensor: torch.Tensor, upload: Upload) -> _Place:
        storage = tensor.untyped_storage()
        with _lock:
            if storage not in _places:
                _places[storage] = weakref.WeakValueDictionary()
            place = _places[storage].setdefault(upload.key(tensor), _Place())
            self._held.setdefault(storage, set()).add(place)
        return place

    def buffers(
        self, tensors: Sequence[torch.Tensor], uploads: Sequence[Upload]
    ) -> list[xla.Buffer]:
        buffers: list[xla.Buffer] = [None] * len(tensors)
        stale = {}
        for position, (tensor, upload) in enumerate(zip(tensors, uploads, strict=True)):
            if not has_memory(tensor) or write_watch.may_be_resized():
                buffers[position] = upload.to_xla(tensor)
            elif (copy := (place := self._place(tensor, upload)).copy) and copy.is_of(tensor):
                buffers[position] = copy.buffer
            else:
                # The device need not hold the old values beside the new.
                stale[position], place.copy = place, None
        # Watching first lets no write from another thread slip in between.
        watches = write_watch.watch([tensors[position] for position in stale]) if stale else []
        for (position, place), watch in zip(stale.items(), watches, strict=True):
            tensor = tensors[position]
            buffers[position] = uploads[position].to_xla(tensor)
            place.copy = _Copy(buffers[position], watch, tensor.shape, tensor.stride())
            events.count("weight_uploads")
        return buffers
