"""Who owns a storage's memory, who else uses it, and whether it has been written."""

import ctypes
import functools
import sys
from typing import Any, Literal, NamedTuple

import torch

from dynaxla.compat.tensors import address_of

Owner = Literal["allocator", "file", "other"]

_SWAPS_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

is_armed = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def arm(tensor: torch.Tensor) -> None:
    """Set torch's copy-on-write flag, which lasts until anything asks for a writable pointer.

    The clone is dropped at once, so that request copies nothing and leaves the address as it is.
    """
    torch._lazy_clone(tensor.detach())


def may_be_resized(weight: torch.Tensor) -> bool:
    """FSDP frees and refills its weights' storages, which torch cannot do to an armed one."""
    if "torch.distributed.fsdp" not in sys.modules or not torch.distributed.is_initialized():
        return False
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    # FSDP2 leaves no mark on a weight, as the first FSDP does.
    is_flat = hasattr(weight, "_fsdp_flattened") or hasattr(weight._base, "_is_flat_param")
    return is_flat or any(isinstance(module, FSDPModule) for module in _module_state_mapping)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def identity(tensor: torch.Tensor) -> int:
    """Of its storage; zero if it has none."""
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else 0  # type: ignore[attr-defined]


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use it. One more use is that of its Python object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def references_to(tensor: torch.Tensor) -> int:
    """From C++: its views, autograd, a running op, or a consumer of DLPack."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


@functools.cache
def references_by_autograd() -> int:
    """To an input that needs no gradient, while a `torch.autograd.Function` runs forward."""

    class Count(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, trained: torch.Tensor, fixed: torch.Tensor) -> int:
            return references_to(fixed)

    with torch.enable_grad():
        return int(Count.apply(torch.zeros((), requires_grad=True), torch.zeros(())))


class _Pointer(NamedTuple):
    """c10's DataPtr: to free the memory, torch calls `deleter` on `context`."""

    deleter: int
    context: int


def _words(storage_impl: int) -> list[int]:
    """A StorageImpl has a vtable and its reference counts, and then its DataPtr."""
    return list((ctypes.c_size_t * 5).from_address(storage_impl))[3:]


@functools.cache
def _known() -> tuple[bool, int, int]:
    """Whether the deleter comes first, and the deleters of a slice and of a mapped file."""
    whole = torch.UntypedStorage(2)
    part, mapped = whole[1:], torch.UntypedStorage.from_file(torch.__file__, False, 0)
    words = _words(part._cdata)
    # If the slice's parent is in neither place, the layout has changed: recognize no deleter.
    if whole._cdata not in words:
        return True, -1, -1
    at = 1 - words.index(whole._cdata)
    return at == 0, words[at], _words(mapped._cdata)[at]


def _pointer(storage_impl: int) -> _Pointer:
    return _Pointer(*_words(storage_impl)[:: 1 if _known()[0] else -1])


def owner_of(tensor: torch.Tensor) -> Owner:
    """Only the deleter tells a file that torch has mapped from one that NumPy has.

    "file" is a slice of torch's mapping, as safetensors and ``torch.load(mmap=True)`` make them.
    "other" is borrowed or shared memory.
    """
    pointer, (_, of_slice, of_file) = _pointer(tensor.untyped_storage()._cdata), _known()
    start = address_of(tensor) - tensor.storage_offset() * tensor.itemsize
    if is_armed(tensor) or pointer.context == start:
        return "allocator"
    is_mapped = pointer.deleter == of_slice and _pointer(pointer.context).deleter == of_file
    return "file" if is_mapped else "other"


def can_replace_memory(tensor: torch.Tensor) -> bool:
    """Where storages cannot swap their memory (torch 2.11), a view would be left behind."""
    return _SWAPS_MEMORY or tensors_on(tensor.untyped_storage()) == 1


def replace_memory(tensor: torch.Tensor, fresh: torch.UntypedStorage) -> None:
    """Give `tensor`, and all that shares its storage, the memory of `fresh`.

    The old memory lives as long as the new, for a kernel in another thread may still be reading it.
    """
    old = tensor.untyped_storage()
    if _SWAPS_MEMORY:
        old._swap_data_ptr_(fresh)  # type: ignore[attr-defined]
        old = fresh
    else:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            tensor.data = moved.set_(fresh, tensor.storage_offset(), tensor.shape, tensor.stride())
    vars(tensor.untyped_storage()).setdefault("_dynaxla_replaced", []).append(old)
