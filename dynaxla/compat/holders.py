"""Learn whether anything but torch's own tensors may hold the address of a storage.

A NumPy array or a DLPack consumer keeps its memory alive through an alias that no Python object
refers to. So each use of the storage must be a tensor that Python can be seen to reach.
"""

import functools
import gc
import inspect
from collections import Counter

import torch


def _storage_of(tensor: torch.Tensor) -> int:
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def _is_tensor(candidate: object) -> bool:
    """`isinstance` would wake lazy modules and proxies."""
    return issubclass(type(candidate), torch.Tensor)


class Holders:
    """Searches the heap at most once, and only if a storage has aliases."""

    @functools.cached_property
    def _in_containers(self) -> dict[int, int]:
        """The storage of each tensor, by the tensor's identity."""
        reached = [x for x in gc.get_referents(*gc.get_objects()) if _is_tensor(x)]
        bases = [x._base for x in reached if _storage_of(x) and x._is_view()]
        return {id(x): _storage_of(x) for x in reached + bases}

    @functools.cached_property
    def _with_callers(self) -> dict[int, int]:
        """The collector does not see into running frames."""
        found, frame = dict(self._in_containers), inspect.currentframe()
        while frame and (frame := frame.f_back):
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "dynaxla.")):
                local = [x for x in frame.f_locals.values() if _is_tensor(x)]
                found |= {id(x): _storage_of(x) for x in local}
        return found

    @functools.cached_property
    def _counts(self) -> Counter[int]:
        return Counter(self._in_containers.values())

    def are_all_tensors(self, tensor: torch.Tensor) -> bool:
        # Autograd refers to a tensor that needs a gradient; such a one cannot be exported.
        if not tensor.requires_grad and tensor._use_count() > 1:  # type: ignore[attr-defined]
            return False
        return self.are_all_aliases(tensor)

    def are_all_aliases(self, tensor: torch.Tensor) -> bool:
        """Leaves open whether `tensor` itself has been exported."""
        storage = tensor.untyped_storage()
        # One use is that of the storage's Python object.
        key, uses = storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1
        if uses == 1 or uses == self._counts[key]:
            return True
        return uses == list(self._with_callers.values()).count(key)
