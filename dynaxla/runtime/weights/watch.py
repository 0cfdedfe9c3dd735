"""Notice that a tensor's values have changed, without reading them.

A tensor's version misses fused optimizers, ``.data`` and NumPy. A copy-on-write barrier on the
storage catches them all. It also trips on whatever merely asks for a writable pointer, as
``data_ptr()`` and DLPack do. It can guard only private memory: a shared tensor is hashed on every
check, which is never wrong but reads all its bytes.

torch 2.13 fails an internal assertion on a write to a guarded storage that has been resized, unless
something tripped the barrier before the resize.
"""

import ctypes
import dataclasses
import hashlib
import time
import weakref

import torch

from dynaxla import locks
from dynaxla.compat import storages
from dynaxla.compat.tensors import address_of
from dynaxla.runtime.weights.sharing import Sharing

# The barrier misses a write that began before it was armed. Where no counter shows such a write
# either, a hash must confirm the values once this many seconds have passed.
_LONGEST_WRITE = 2.0


@dataclasses.dataclass(eq=False, slots=True)
class _Barrier:
    """One arming of a storage, which all its watchers share."""

    trusted_from: float
    is_latest: bool = True
    """False once it has tripped. The storage's flag cannot say so, for it may be armed again."""


_barriers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Barrier] = weakref.WeakKeyDictionary()
_lock = locks.new()


def _digest(tensor: torch.Tensor) -> bytes:
    """Of the elements in memory order, and so the same for a transpose."""
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    dense = tensor.detach().permute(order).contiguous().cpu()
    memory = (ctypes.c_char * dense.nbytes).from_address(address_of(dense))
    return hashlib.sha256(memory).digest()


def _guard(tensor: torch.Tensor, sharing: Sharing) -> _Barrier | None:
    """The barrier that sees every write from now on, if there is one."""
    with _lock:
        if barrier := _barriers.get(tensor.untyped_storage()):
            barrier.is_latest = barrier.is_latest and storages.is_armed(tensor)
        if not barrier or not barrier.is_latest:
            if storages.owner_of(tensor) == "file":
                sharing.move(tensor, alignment=1)
            if storages.owner_of(tensor) != "allocator" or not sharing.is_private(tensor):
                return None
            storages.arm(tensor)
            # Another thread may have exported it in between.
            if not sharing.is_private(tensor):
                return None
            delay = _LONGEST_WRITE if sharing.may_hide_a_write(tensor) else 0
            _barriers[tensor.untyped_storage()] = barrier = _Barrier(time.monotonic() + delay)
        return barrier if barrier.trusted_from <= time.monotonic() else None


class Watch:
    """The values of a tensor from one moment on. It keeps neither the tensor nor its memory alive.

    A tripped barrier counts as a change. With `exact`, a hash decides instead, so that a mere
    ``data_ptr()`` is none. That costs one read now.
    """

    def __init__(self, tensor: torch.Tensor, sharing: Sharing, exact: bool = False) -> None:
        # torch raises the version when a write ends, so this also reveals one that is under way.
        self._version = storages.version_of(tensor)
        self._barrier = _guard(tensor, sharing)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._digest = _digest(tensor) if exact or not self._barrier else None

    @property
    def is_free(self) -> bool:
        """Whether a check costs nothing. Otherwise each one hashes the tensor."""
        return self._barrier is not None

    def unchanged(self, tensor: torch.Tensor, sharing: Sharing) -> bool:
        """Whether `tensor`, which spans the same elements, certainly has the same values."""
        is_same = tensor.untyped_storage() is self._storage()
        if not is_same or storages.version_of(tensor) != self._version:
            return False
        if (barrier := self._barrier) and storages.is_armed(tensor) and barrier.is_latest:
            return True
        if self._digest is None:
            return False
        barrier = _guard(tensor, sharing)
        if _digest(tensor) != self._digest:
            return False
        self._barrier = barrier
        return True
