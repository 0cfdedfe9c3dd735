"""XLA's clients, executables and buffers, from jaxlib."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

# Imported for its side effect of quieting XLA's start-up log; jaxlib would import it anyway.
import jax  # noqa: F401
from jaxlib import _jax, xla_client

Client = Any
Device = Any
Buffer = Any
LoadedExecutable = Any
ResultMaker = Any

buffer_from_dlpack = _jax.dlpack_managed_tensor_to_buffer
buffer_to_dlpack = _jax.buffer_to_dlpack_managed_tensor
"""Waits until the buffer is computed."""


def make_cpu_client(threads: int) -> Client:
    """A client of our own, which JAX's backend and settings never touch."""
    before = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = str(threads)
    try:
        return xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    finally:
        if before is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = before


def start_cuda_plugin() -> bool:
    """Load JAX's CUDA plugin as JAX would, without starting a backend of JAX's."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    if not xla_client.pjrt_plugin_loaded("cuda"):
        return False
    if not xla_client.pjrt_plugin_initialized("cuda"):
        xla_client.initialize_pjrt_plugin("cuda")
    return True


def make_cuda_client(index: int) -> Client:
    """A client for one GPU. It takes memory as it needs it, and leaves the rest to torch."""
    options: Any = {"platform_name": "cuda", "visible_devices": [index], "preallocate": False}
    return xla_client.make_c_api_client("cuda", options)


def compile_options(flags: Mapping[str, Any]) -> Any:
    options = xla_client.CompileOptions()
    options.env_option_overrides = list(flags.items())
    return options


def compile_module(device: Device, text: str, flags: Mapping[str, Any]) -> LoadedExecutable:
    options = compile_options(flags)
    return device.client.compile_and_load(text, xla_client.DeviceList((device,)), options)


def execute(
    loaded: LoadedExecutable, buffers: list[Buffer], makers: list[ResultMaker]
) -> list[Buffer]:
    """`makers` starts empty. Filled, it spares jaxlib working out each result's type again."""
    if makers:
        return loaded.execute_sharded(buffers).consume_with_handlers(makers)
    results = loaded.execute(buffers)
    with contextlib.suppress(AttributeError, TypeError):
        makers[:] = [_jax.array_result_handler(r.aval, r.sharding, True, True) for r in results]
    return results
