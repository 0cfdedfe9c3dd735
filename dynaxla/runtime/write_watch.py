"""Notice that a tensor's values have changed, without reading them.

A tensor's version misses fused optimizers, ``.data`` and NumPy. A copy-on-write barrier on the
storage catches them all. It also trips on whatever merely asks for a writable pointer, as
``data_ptr()`` and DLPack do, so hand the values on first and call `watch` afterwards.

The barrier cannot guard memory that is written behind torch's back: shared memory, memory that
NumPy, a file mapping or XLA owns, and memory of which NumPy or a DLPack consumer holds a view. A
private file mapping, as from safetensors, is moved into torch's own memory once. The others are
hashed on every check, which is never wrong but reads all their bytes. Only a write through a bare
address taken before `watch` goes unnoticed, or through an earlier DLPack export of a frozen
`Parameter` itself.

torch 2.13 fails an internal assertion on a write to a guarded storage that has been resized, unless
something tripped the barrier before the resize.
"""

import ctypes
import dataclasses
import hashlib
import sys
import threading
import weakref
from collections.abc import Sequence

import torch

from dynaxla.compat import copy_on_write
from dynaxla.compat.holders import Holders
from dynaxla.compat.tensors import address_of
from dynaxla.runtime import weights


@dataclasses.dataclass(eq=False, slots=True)
class _Barrier:
    """What all watchers of one storage share."""

    epoch: object = None
    """Replaced at each arming, so that no watcher hides a write from another."""
    known_holders: tuple[object, ...] = ()
    """The counts at which all holders were last found to be tensors; finding that is slow."""


_barriers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Barrier] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.shape, tensor.stride(), tensor.storage_offset(), flags


def _digest(tensor: torch.Tensor) -> bytes:
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    dense = tensor.detach().permute(order).contiguous().cpu()
    memory = (ctypes.c_char * dense.nbytes).from_address(address_of(dense))
    return hashlib.sha256(memory).digest()


def _arm(tensor: torch.Tensor, holders: Holders) -> _Barrier | None:
    storage = tensor.untyped_storage()
    with _lock:
        barrier = _barriers.setdefault(storage, _Barrier())
        if barrier.epoch is not None and copy_on_write.is_armed(tensor):
            return barrier
        barrier.epoch = None
        counts = (*copy_on_write.use_counts(tensor), storage.resizable())
        # In training, autograd holds even a frozen parameter, which would look like an export.
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        is_private = holders.are_all_aliases if is_parameter else holders.are_all_tensors
        if counts != barrier.known_holders and not is_private(tensor):
            return None
        barrier.known_holders = counts
        if not copy_on_write.arm(tensor):
            return None
        barrier.epoch = object()
        return barrier


class Watch:
    """The values of a tensor at one moment. It keeps neither the tensor nor its memory alive."""

    def __init__(self, tensor: torch.Tensor, exact: bool, holders: Holders) -> None:
        self._layout = _layout(tensor)
        self._follow(tensor, holders)
        self._digest = _digest(tensor) if exact or self._barrier is None else None

    def _follow(self, tensor: torch.Tensor, holders: Holders) -> None:
        self._barrier = _arm(tensor, holders)
        self._epoch = self._barrier and self._barrier.epoch
        self._storage = weakref.ref(tensor.untyped_storage())
        self._version = copy_on_write.version_of(tensor)

    @property
    def is_free(self) -> bool:
        """Whether a check costs nothing. Otherwise each one hashes the tensor."""
        return self._barrier is not None

    def unchanged(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` certainly has the values and the layout that were watched."""
        if _layout(tensor) != self._layout:
            return False
        if (
            self._barrier is not None
            and self._barrier.epoch is self._epoch
            and tensor.untyped_storage() is self._storage()
            and copy_on_write.is_armed(tensor)
            # A lazy clone by other code would set the flag again.
            and copy_on_write.version_of(tensor) == self._version
        ):
            return True
        if self._digest is None or _digest(tensor) != self._digest:
            return False
        if self._barrier is not None:
            self._follow(tensor, Holders())
        return True


def may_be_resized() -> bool:
    """FSDP frees and refills its weights' storages, which torch cannot do to a guarded one."""
    return "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()


def watch(tensors: Sequence[torch.Tensor], exact: bool = False) -> list[Watch]:
    """Watch tensors that have memory. Any number of watchers may watch the same one.

    A tripped barrier counts as a change. With `exact`, a hash decides instead, so that a mere
    ``data_ptr()``, or another tensor with the same values, is none. That costs one read now.
    """
    holders = Holders()
    weights.take_over([t for t in tensors if not t.untyped_storage().resizable()], holders)
    return [Watch(tensor, exact, holders) for tensor in tensors]
