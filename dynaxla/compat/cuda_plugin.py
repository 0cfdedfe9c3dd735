"""JAX's CUDA plugin: its client, its libraries' versions, and compiling without a GPU."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dynaxla.compat import pjrt, xla

# Only now: XLA prints a start-up log unless `xla` has been imported first.
import jax  # isort: skip
from jaxlib import _jax, xla_client  # isort: skip

_PLATFORM = "cuda"
_CUDA_VERSIONS = (13, 12)


def installed() -> int | None:
    """The major CUDA version of the plugin, if there is one."""
    found = (v for v in _CUDA_VERSIONS if importlib.util.find_spec(f"jax_cuda{v}_plugin"))
    return next(found, None)


def start() -> bool:
    """Load the plugin as JAX would, without starting a backend of JAX's."""
    if _PLATFORM not in pjrt.platforms():
        return False
    if not xla_client.pjrt_plugin_initialized(_PLATFORM):
        xla_client.initialize_pjrt_plugin(_PLATFORM)
    return True


def client_options() -> dict[str, Any]:
    """What ``XLA_PYTHON_CLIENT_*`` and ``JAX_CUDA_VISIBLE_DEVICES`` ask for, and no default."""
    options = dict(xla_client.generate_pjrt_gpu_plugin_options())
    if (visible := os.environ.get("JAX_CUDA_VISIBLE_DEVICES", "all")) != "all":
        options["visible_devices"] = [int(index) for index in visible.split(",")]
    return options


def make_client(options: Mapping[str, Any]) -> xla.Client:
    make = functools.partial(xla_client.make_c_api_client, _PLATFORM, dict(options))
    # Over several hosts, JAX's own way also connects the client to the coordinator.
    return pjrt.client_of(_PLATFORM, None if jax.distributed.is_initialized() else make)


def library_versions() -> dict[str, str]:
    """Of the libraries that are loaded, not of those that the plugin was built with."""
    module = importlib.import_module(f"jax_cuda{installed()}_plugin._versions")
    queries = {
        "CUDA driver": module.cuda_driver_get_version,
        "cuDNN": module.cudnn_get_version,
        "cuBLAS": module.cublas_get_version,
    }
    return {name: str(query()) for name, query in queries.items()}


def described_devices(description: str, count: int) -> tuple[xla.Device, ...]:
    """Devices that can be compiled for, from a GpuTargetConfigProto. They need no driver."""
    if not xla_client.pjrt_plugin_loaded(_PLATFORM):
        # JAX loads its plugins once, and complains of one that is loaded already.
        _load_quietly_through_jax()
    if not xla_client.pjrt_plugin_loaded(_PLATFORM):
        package = importlib.util.find_spec(f"jax_plugins.xla_cuda{installed()}")
        assert package is not None and package.origin is not None
        library = Path(package.origin).with_name("xla_cuda_plugin.so")
        xla_client.load_pjrt_plugin_dynamically(_PLATFORM, str(library))
    options: Any = {"target_config": description, "topology": f"1x1x{count}"}
    return tuple(
        _jax.get_default_c_api_topology(_PLATFORM, "", options)._make_compile_only_devices()
    )


def _load_quietly_through_jax() -> None:
    """Without a driver that fails, and JAX would log the traceback."""
    from jax._src import xla_bridge

    def hide(record: Any) -> bool:
        return "xla_cuda" not in record.getMessage()

    xla_bridge.logger.addFilter(hide)
    try:
        pjrt.platforms()
    finally:
        xla_bridge.logger.removeFilter(hide)


def compile_only(mesh: pjrt.Mesh, text: str, flags: Mapping[str, Any]) -> Any:
    """The result has ``get_compiled_memory_stats()`` and ``hlo_modules()``, but cannot run."""
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir

    with make_ir_context():
        module, options = ir.Module.parse(text), xla.compile_options(mesh, flags)
        return mesh.client.compile(module, xla_client.DeviceList(mesh.devices), options)
