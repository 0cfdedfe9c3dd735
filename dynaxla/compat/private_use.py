"""torch's one slot for a device of another's making, filled from Python alone."""

import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

KEY = "PrivateUse1"
_FREE_SLOT = "privateuseone"
_DLPACK_EXTENSION = 12
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_aten = torch.ops.aten

new_storage = torch._C._construct_storage_from_data_pointer
flash_attention = _aten._scaled_dot_product_flash_attention_for_cpu.default
is_backward_threaded = torch._C._is_multithreading_enabled
set_backward_threaded = torch._C._set_multithreading_enabled


def holder() -> str:
    """The name of the device that has the slot; empty if it is free."""
    name = torch._C._get_privateuse1_backend_name()
    return "" if name == _FREE_SLOT else name


def take(name: str, module: Any) -> None:
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    before = torch._C._accelerator_getAccelerator(), torch._C._get_accelerator()
    _setup_privateuseone_for_python_backend(name, module)
    # It would be `torch.accelerator` now, and libraries would move the user's models to it unasked.
    torch._C._accelerator_getAccelerator = lambda: before[0]
    torch._C._get_accelerator = lambda check=False: before[1]
    _answer_for(torch.get_device_module(before[0]) if before[0] else module)


def _answer_for(module: Any) -> None:
    """These calls of `torch.accelerator` would ask the slot for an allocator, which it lacks."""
    answers: dict[str, Callable[..., Any]] = {
        "isAllocatorInitialized": lambda: True,
        "getDeviceStats": lambda _: {
            "allocated_bytes": {"all": {"current": module.memory_allocated()}}
        },
        "getMemoryInfo": module.mem_get_info,
        "synchronizeDevice": module.synchronize,
        "emptyCache": module.empty_cache,
        "resetPeakStats": lambda _: None,
        "resetAccumulatedStats": lambda _: None,
    }
    for question, answer in answers.items():
        setattr(torch._C, f"_accelerator_{question}", answer)


@functools.cache
def _prototype(index: int, dtype: torch.dtype, is_inference: bool) -> torch.Tensor:
    """`create_empty_tensor` alone would give it a meta storage, and always the first device."""
    capsule = torch.to_dlpack(torch.empty(1, dtype=torch.uint8, device="cpu"))
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(managed + 8)[:] = [_DLPACK_EXTENSION, index]
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        nothing = torch._C._from_dlpack(capsule)[:0].view(dtype)
        tensor = torch._C._acc.create_empty_tensor((0,), dtype)
        tensor.data = nothing
    return tensor


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> torch.Tensor:
    """A new one, and no view."""
    model = _prototype(storage.device.index, dtype, torch.is_inference_mode_enabled())
    tensor = _aten.as_strided.default.redispatch(_CPU, model, (0,), (1,))
    return point_at(tensor, storage, offset, shape, strides)


point_at: Callable[..., torch.Tensor] = functools.partial(
    _aten.set_.source_Storage_storage_offset.redispatch, _CPU
)


def metadata_only(op: OpOverload) -> Callable[..., Any]:
    """ATen's CPU kernel of a view touches no memory, and keeps the tensor's device."""
    return functools.partial(op.redispatch, _CPU)


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def replace_cpu_kernel(library: torch.library.Library, name: str, kernel: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "CPU")


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]


def writing_forms(op: Any) -> list[Any]:
    """The in-place and ``out=`` overloads that compute what `op` does."""
    name = op.overloadpacket.__name__.removesuffix("_functional")
    packets = filter(None, (getattr(_aten, each, None) for each in (name, f"{name}_")))
    forms = [getattr(packet, each) for packet in packets for each in packet.overloads()]
    forms = [f for f in forms if f._schema.is_mutable and torch._C._dispatch_has_kernel(f.name())]
    return [form for form in forms if _inputs(form) == _inputs(op)]


def returned_arguments(op: OpOverload) -> list[str | None]:
    """For each value that it returns, the written argument that this is."""
    arguments: Any = [a for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    names = {frozenset(a.alias_info.before_set): a.name for a in arguments}
    aliases = (value.alias_info for value in op._schema.returns)
    return [names.get(frozenset(alias.before_set)) if alias else None for alias in aliases]


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def is_accumulating_gradient() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and type(node).__name__ == "AccumulateGrad"


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def without_modes() -> Any:
    """Our own tensors' ops, within a kernel, are no business of the user's modes."""
    return torch._C.DisableTorchFunction()


def with_signs_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Give `tensor` the lazy conjugation and negation that `model` has."""
    torch._C._set_conj(tensor, model.is_conj())
    torch._C._set_neg(tensor, model.is_neg())
    return tensor
