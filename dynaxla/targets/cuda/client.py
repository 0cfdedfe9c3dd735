"""The one client for all GPUs of the process."""

import functools
import threading
from typing import Any

import torch

from dynaxla.compat import cuda_plugin, xla
from dynaxla.devices import forks
from dynaxla.errors import DynaxlaError

# XLA would take three quarters of each GPU at once, and never more. It shares them with torch.
_POOL = {"preallocate": False, "memory_fraction": 0.95}
_lock = threading.Lock()


def options() -> dict[str, Any]:
    asked = cuda_plugin.client_options()
    return asked if asked.get("preallocate") else _POOL | asked


@functools.cache
def _client() -> xla.Client:
    if torch.version.hip:
        raise DynaxlaError("dynaxla runs on the CPU and on NVIDIA's GPUs, but not with ROCm")
    if not cuda_plugin.installed():
        major = (torch.version.cuda or "13").partition(".")[0]
        raise DynaxlaError(
            "To run on a GPU, dynaxla needs JAX's CUDA plugin, which is not installed. Install "
            f"dynaxla's `cuda` extra, or run: pip install 'jax[cuda{major}]'"
        )
    if not cuda_plugin.start():
        raise DynaxlaError(
            "JAX's CUDA plugin is installed but did not start. It needs a GPU, an NVIDIA driver "
            "for its CUDA version, and the same version number as jaxlib"
        )
    return cuda_plugin.make_client(options())


def client() -> xla.Client:
    forks.note_xla_started()
    with _lock:
        return _client()


def device(index: int) -> xla.Device:
    """`index` is torch's, which is the driver's; XLA numbers only the devices that it uses."""
    devices = {found.local_hardware_id: found for found in client().local_devices()}
    if index not in devices:
        raise DynaxlaError(
            f"XLA sees the GPUs {sorted(devices)}, but not cuda:{index}; "
            "check JAX_CUDA_VISIBLE_DEVICES"
        )
    return devices[index]
