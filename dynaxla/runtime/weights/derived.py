"""The one cache of values derived from weights: what `freeze` folds, and copies on a device."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from dynaxla import locks
from dynaxla.compat.storages import may_be_resized
from dynaxla.compat.tensors import has_memory
from dynaxla.runtime.weights.sharing import Sharing, note_slow
from dynaxla.runtime.weights.watch import Watch

Value = TypeVar("Value")


@dataclasses.dataclass(eq=False)
class _Entry:
    """Shared by all graphs that derive the value, so that a new one replaces the old for all."""

    kept: tuple[list[Watch], Any] | None = None
    deriving: threading.Lock = dataclasses.field(default_factory=locks.new)

    def current(self, weights: Sequence[torch.Tensor], sharing: Sharing) -> Any:
        """The watches and the value, unless a weight has changed."""
        if kept := self.kept:
            for watch, weight in zip(kept[0], weights, strict=True):
                if not watch.unchanged(weight, sharing):
                    return None
        return kept


# Keyed by the first weight's storage: a weak reference to a tensor would block `swap_tensors`.
_entries: weakref.WeakKeyDictionary[
    torch.UntypedStorage, weakref.WeakValueDictionary[Hashable, _Entry]
] = weakref.WeakKeyDictionary()
_lock = locks.new()


def layout_of(tensor: torch.Tensor, order: Sequence[int] | None = None) -> Hashable:
    """Which elements of its storage a tensor has, and how it reads them, with axes in `order`."""
    shape, strides = tensor.shape, tensor.stride()
    axes = (shape, strides) if order is None else tuple((shape[a], strides[a]) for a in order)
    return axes, tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def find(key: Hashable, weight: torch.Tensor, sharing: Sharing) -> Any:
    """The value that some graph keeps for this one weight, or else None."""
    entry = _entries.get(weight.untyped_storage(), {}).get(key) if has_memory(weight) else None  # type: ignore[call-overload]
    kept = entry and entry.current([weight], sharing)
    return kept[1] if kept else None


class DerivedValues:
    """A graph's share of the cache. A value lasts while a graph uses it and its weights live."""

    def __init__(self, exact: bool) -> None:
        """Set `exact` if deriving costs more than hashing the weights: see `Watch`."""
        self._exact = exact
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Entry]]
        self._held = weakref.WeakKeyDictionary()

    def _entry(self, key: Hashable, storage: torch.UntypedStorage) -> _Entry:
        if (entry := self._held.get(storage, {}).get(key)) is None:
            with _lock:
                shared = _entries.setdefault(storage, weakref.WeakValueDictionary())
                entry = shared.setdefault(key, _Entry())
                self._held.setdefault(storage, {})[key] = entry
        return entry

    def get(
        self,
        key: Hashable,
        weights: Sequence[torch.Tensor],
        names: Sequence[str],
        sharing: Sharing,
        derive: Callable[[], Value],
    ) -> Value:
        """`key` holds all that the value depends on but the weights' values, their layouts too."""
        if any(map(may_be_resized, weights)) or not all(map(has_memory, weights)):
            return derive()
        entry = self._entry(key, weights[0].untyped_storage())
        if not (kept := entry.current(weights, sharing)):
            with entry.deriving:
                # Another thread may have derived it while this one waited.
                if not (kept := entry.current(weights, sharing)):
                    # Free the old value first, so that the two are never in memory together.
                    entry.kept = None
                    # Watch before deriving, so that a write by another thread meanwhile is seen.
                    watches = [Watch(weight, sharing, self._exact) for weight in weights]
                    entry.kept = kept = watches, derive()
        for name, watch in zip(names, kept[0], strict=True):
            if not watch.is_free:
                note_slow(name, "hashed")
        return kept[1]
