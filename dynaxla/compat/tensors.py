"""Private operations on tensors and storages."""

from collections.abc import Callable
from typing import Any

import torch

to_dlpack = torch._C._to_dlpack
from_dlpack = torch._C._from_dlpack


def _address_in_storage(tensor: torch.Tensor) -> int:
    """For torch 2.11, which lacks `const_data_ptr`."""
    if not torch._C._has_storage(tensor) or not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        return tensor.data_ptr()
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


address_of: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", _address_in_storage
)
"""`data_ptr` counts as a write to a storage that is copy-on-write."""
# The public properties cost several times as much, and these are read on every call.
float32_precision = torch._C._get_fp32_precision_getter
fills_uninitialized = torch._C._get_deterministic_fill_uninitialized_memory


def are_like(*tensors: torch.Tensor) -> Callable[..., bool]:
    """One quick test for their dtypes, shapes, strides and dispatch keys. It keeps no tensor."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a batched, sparse, meta or zero tensor, a wrapper, and one with a freed storage."""
    try:
        return address_of(tensor) != tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        return False


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage. A fake tensor has one too."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    """Such as the gradient of `sgn`."""
    return tensor._is_zerotensor()


def is_freed(tensor: torch.Tensor) -> bool:
    """As after ``untyped_storage().resize_(0)``. ATen's kernels would crash on it too."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return (
        is_plain
        and not wrapped
        and torch._C._has_storage(tensor)
        and not tensor.untyped_storage().nbytes()
    )


def is_plain_example(value: object) -> bool:
    """Whether a value that Dynamo traced is a strided tensor, and no subclass or transform's."""
    if type(value) is not torch._subclasses.FakeTensor or value.layout != torch.strided:
        return False
    return not value.is_nested and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def was_written(tensor: torch.Tensor) -> bool:
    """In place, since it was made. An inference tensor keeps no count, and so may have been."""
    return tensor.is_inference() or tensor._version > 0
