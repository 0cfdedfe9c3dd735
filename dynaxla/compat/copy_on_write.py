"""torch's copy-on-write flag as a write barrier.

A storage that was cloned lazily keeps the flag until anything asks for a writable pointer to it.
The clone is dropped at once, so that request copies nothing and leaves the address as it is.
"""

import torch

is_armed = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def arm(tensor: torch.Tensor) -> bool:
    """False if the memory is not from torch's allocator: mapped, shared, NumPy's or XLA's."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def use_counts(tensor: torch.Tensor) -> tuple[int, int]:
    """Of the storage and of the tensor, as far as an export to another library raises them."""
    own = 1 if tensor.requires_grad else tensor._use_count()  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata), own
