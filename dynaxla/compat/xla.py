"""XLA's clients, executables and buffers, from jaxlib."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any

from dynaxla.compat import quiet_jax  # noqa: F401

# isort: split
import numpy as np
import torch
from jax._src import lib
from jaxlib import _jax, xla_client

from dynaxla.compat.affinity import on_all_places
from dynaxla.compat.pjrt import Mesh, MeshExecutable

Client = Any
Device = Any
Buffer = Any
LoadedExecutable = Any
ResultMaker = Any

_LLVM_OPTIONS = "xla_backend_extra_options"
AS_TUPLE = "parameter_is_tupled_arguments"
"""A compile option that may stand among the flags."""

buffer_from_dlpack = _jax.dlpack_managed_tensor_to_buffer
buffer_to_dlpack = _jax.buffer_to_dlpack_managed_tensor
"""Waits until the buffer is computed, or has the stream wait that it is given."""


collect_garbage = _jax.collect_garbage
"""Frees the buffers whose DLPack tensors were dropped. Otherwise they wait for the next execution,
or for Python's collector."""


class _Collector:
    # Not a Python function, in which a KeyboardInterrupt could be raised, and be lost.
    __del__ = staticmethod(collect_garbage)


class _Memory(ctypes.Array[ctypes.c_char]):
    """Any stretch of memory, and what is to be released with it, in this order."""

    _type_, _length_ = ctypes.c_char, 1 << 60
    owner: torch.Tensor
    collector: _Collector


def freed_when_dropped(exported: torch.Tensor) -> torch.Tensor:
    """A tensor to stand for one that came from a CPU buffer by DLPack, in the same memory."""
    memory = _Memory.from_address(exported.data_ptr())
    memory.owner, memory.collector = exported, _Collector()
    flat = torch.frombuffer(memory, dtype=exported.dtype, count=exported.numel())
    return flat.as_strided_(exported.shape, exported.stride())


def make_cpu_client(
    threads: int, devices: int = 1, asynchronous: bool = False, **hosts: Any
) -> Client:
    """A client of our own, which JAX's backend and settings never touch."""
    # XLA takes a thread count from nowhere else. `os.environ`, which others read, does not change.
    os.putenv("PJRT_NPROC", str(threads))
    try:
        with on_all_places():
            return xla_client.make_cpu_client(
                asynchronous=asynchronous, num_devices=devices, **hosts
            )
    finally:
        if (given := os.environ.get("PJRT_NPROC")) is None:
            os.unsetenv("PJRT_NPROC")
        else:
            os.putenv("PJRT_NPROC", given)


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _with_llvm_options(options: Any, text: str) -> Any:
    """jaxlib cannot set this flag, a map. But protobuf merges what is appended to a message."""
    # Reading them fills in XLA's defaults.
    assert options.executable_build_options.debug_options is not None
    pairs = (option.encode().partition(b"=") for option in text.split(","))
    entries = b"".join(_field(500, _field(1, key) + _field(2, value)) for key, _, value in pairs)
    # CompileOptionsProto.executable_build_options.debug_options.xla_backend_extra_options
    return options.ParseFromString(options.SerializeAsString() + _field(3, _field(3, entries)))


def compile_options(device: Device, flags: Mapping[str, Any]) -> Any:
    options = xla_client.CompileOptions()
    if _LLVM_OPTIONS in flags:
        options = _with_llvm_options(options, flags[_LLVM_OPTIONS])
    options.env_option_overrides = [
        f for f in flags.items() if f[0] not in (_LLVM_OPTIONS, AS_TUPLE)
    ]
    options.parameter_is_tupled_arguments = flags.get(AS_TUPLE, False)
    if lib.cuda_path and "xla_gpu_cuda_data_dir" not in os.environ.get("XLA_FLAGS", ""):
        # pip's toolkit, as in JAX. XLA would look for ptxas and libdevice only in the system's.
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = lib.cuda_path
    if isinstance(device, Mesh):
        device.configure(options)
    elif device.id:
        options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    return options


def load_on(
    device: Device, flags: Mapping[str, Any], load: Callable[..., Any], program: str | bytes
) -> LoadedExecutable:
    """`load` is a method of the client, and `device` may be a `Mesh`."""
    devices = device.devices if isinstance(device, Mesh) else (device,)
    # XLA starts the threads of its compiler when it first needs them.
    with on_all_places():
        loaded = load(program, xla_client.DeviceList(devices), compile_options(device, flags))
    return MeshExecutable(loaded, device) if isinstance(device, Mesh) else loaded


def compile_module(device: Device, text: str, flags: Mapping[str, Any]) -> LoadedExecutable:
    return load_on(device, flags, device.client.compile_and_load, text)


def copy_buffer(buffer: Buffer) -> Buffer:
    """In memory that XLA owns, on the same device."""
    copy = xla_client.ArrayCopySemantics.ALWAYS_COPY
    devices = xla_client.DeviceList((buffer.device,))
    return xla_client.batched_copy_array_to_devices_with_sharding(
        [buffer], [devices], [buffer.sharding], [copy]
    )[0].block_until_ready()


def execute(
    loaded: LoadedExecutable, buffers: list[Buffer], makers: list[ResultMaker]
) -> list[Buffer]:
    """`makers` starts empty. Filled, it spares jaxlib working out each result's type again."""
    if makers:
        return loaded.execute_sharded(buffers).consume_with_handlers(makers)
    results = loaded.execute(buffers)
    if isinstance(loaded, MeshExecutable):
        return results
    with contextlib.suppress(AttributeError, TypeError):
        makers[:] = [_jax.array_result_handler(r.aval, r.sharding, True, True) for r in results]
    return results
