"""Tell the weights that only this call can reach from those that are shared.

A NumPy array or a DLPack consumer writes to a tensor's memory behind torch's back. All that shows
of one is a use count, so a storage is private only if torch owns its memory and the call's own
tensors explain every use. A shared one is never moved, and is copied or hashed on each call.
"""

import functools
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import torch

from dynaxla import locks
from dynaxla.compat import storages
from dynaxla.compat.tensors import address_of
from dynaxla.files import system_text

slow_weights: ContextVar[dict[str, str] | None] = ContextVar("slow_weights", default=None)
"""While `explain` runs, it collects here what is done on every call to each weight, by name."""

_moving = locks.new()


def note_slow(name: str, treatment: str) -> None:
    if (noted := slow_weights.get()) is not None:
        noted[name] = treatment


class Sharing:
    """For one call. `given` are its values, and `is_training` says that autograd holds them."""

    def __init__(self, given: Iterable[Any], is_training: bool) -> None:
        self._given, self._is_training = given, is_training

    @functools.cached_property
    def _by_storage(self) -> dict[int, dict[int, torch.Tensor]]:
        found: dict[int, dict[int, torch.Tensor]] = {}
        for value in self._given:
            if isinstance(value, torch.Tensor):
                found.setdefault(storages.identity(value), {})[id(value)] = value
        return found

    @functools.cached_property
    def _private_mappings(self) -> list[tuple[int, int]]:
        fields = [line.split(maxsplit=5) for line in system_text("/proc/self/maps").splitlines()]
        spans = [f[0].split("-") for f in fields if f[1].endswith("p") and f[4] != "0"]
        return [(int(start, 16), int(end, 16)) for start, end in spans]

    def _uses_are_explained(self, tensor: torch.Tensor) -> bool:
        given = self._by_storage.get(storages.identity(tensor), {}) | {id(tensor): tensor}
        bases = [base for base in map(storages.base_of, given.values()) if base is not None]
        aliases = given | {id(base): base for base in bases}
        held = storages.references_by_autograd() if self._is_training else 0
        # Extra references to a tensor that needs a gradient are autograd's: DLPack refuses one.
        return len(aliases) == storages.tensors_on(tensor.untyped_storage()) and all(
            alias.requires_grad
            or storages.references_to(alias)
            <= sum(base is alias for base in bases) + held * (key in given)
            for key, alias in aliases.items()
        )

    def is_private(self, tensor: torch.Tensor) -> bool:
        owner = storages.owner_of(tensor)
        if owner == "other" or not self._uses_are_explained(tensor):
            return False
        address = address_of(tensor)
        return owner == "allocator" or any(a <= address < b for a, b in self._private_mappings)

    def may_hide_a_write(self, tensor: torch.Tensor) -> bool:
        """Whether another thread could be in the midst of one that no counter will show.

        An inference tensor has no version, and a fused optimizer leaves the version as it is.
        """
        is_held = tensor.requires_grad and not self._is_training and storages.references_to(tensor)
        return threading.active_count() > 1 and bool(tensor.is_inference() or is_held)

    def move(self, tensor: torch.Tensor, alignment: int) -> bool:
        """Give a private tensor aligned memory from torch's allocator. Its views follow it."""
        storage, shift = tensor.untyped_storage(), -tensor.storage_offset() * tensor.itemsize
        shift, size = shift % alignment, storage.nbytes()
        # Aligning one of several tensors in a flat buffer would only misalign another.
        if (shift and 2 * tensor.nbytes <= size) or not storages.can_replace_memory(tensor):
            return False
        with _moving:
            version = storages.version_of(tensor)
            if not self.is_private(tensor):
                return False
            fresh = torch.UntypedStorage(size + shift)
            fresh = (fresh[shift:] if shift else fresh).copy_(storage)
            # Another thread may have written meanwhile.
            is_stale = threading.active_count() > 1 and not _bytes(fresh).equal(_bytes(storage))
            if is_stale or storages.version_of(tensor) != version:
                return False
            storages.replace_memory(tensor, fresh)
        return True


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
