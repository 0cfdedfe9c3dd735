"""Keep what a frozen graph computes from its weights, until one of them changes."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dynaxla.compat.tensors import has_memory
from dynaxla.runtime import write_watch


class _Kept(NamedTuple):
    watches: list[write_watch.Watch]
    results: Any
    owner: weakref.ref[torch.UntypedStorage]


class FrozenValues:
    """Takes the place of `passes.freezing.of_weights`. One graph may serve several models."""

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}
        self._lock = threading.Lock()

    def __call__(self, body: Callable[..., Any], *weights: torch.Tensor) -> Any:
        kept = self._kept.get(id(weights[0]))
        if kept and all(w.unchanged(x) for w, x in zip(kept.watches, weights, strict=True)):
            return kept.results
        if write_watch.may_be_resized() or not all(map(has_memory, weights)):
            return body(*weights)
        with self._lock:
            return self._compute(body, weights).results

    def _compute(self, body: Callable[..., Any], weights: Sequence[torch.Tensor]) -> _Kept:
        key, kept = id(weights[0]), self._kept
        kept.pop(key, None)
        results = body(*weights)
        # A weak reference to a tensor would block `swap_tensors`, so its storage stands in.
        owner = weakref.ref(weights[0].untyped_storage(), lambda _: kept.pop(key, None))
        kept[key] = new = _Kept(write_watch.watch(weights, exact=True), results, owner)
        return new
