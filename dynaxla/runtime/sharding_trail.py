"""Remember how each tensor was split over a mesh, so that later graphs split it the same way.

Globs name only the inputs of a forward graph. Saved activations, and whatever crosses a graph
break or an op in ATen, are recognized by their storage.
"""

import functools
import weakref
from collections.abc import Hashable

import torch

from dynaxla.compat.pjrt import Sharding
from dynaxla.compat.tensors import has_memory


class Trail:
    """An axis is known by the memory that it spans, which transposing and flattening keep."""

    def __init__(self) -> None:
        self._spans: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, tuple[str, ...]]]
        self._spans = weakref.WeakKeyDictionary()

    def note(self, tensor: torch.Tensor, sharding: Sharding) -> None:
        if any(sharding) and has_memory(tensor):
            split = zip(_spans(tensor), sharding, strict=False)
            self._spans[tensor.untyped_storage()] = {span: names for span, names in split if names}

    def recall(self, tensor: torch.Tensor) -> Sharding:
        if not has_memory(tensor) or not (noted := self._spans.get(tensor.untyped_storage())):
            return ()
        unused = {span: names for span, names in noted.items() if span}
        return tuple(unused.pop(span, ()) for span in _spans(tensor))


def _spans(tensor: torch.Tensor) -> list[int]:
    return [n * step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]


@functools.cache
def trail_for(*options: Hashable) -> Trail:
    """Only graphs with the same mesh and the same globs follow one another."""
    return Trail()
