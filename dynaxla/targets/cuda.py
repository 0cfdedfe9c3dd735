"""NVIDIA's GPUs. None of this has run on a real one yet.

The two libraries take turns. `wait_for_torch` comes before every execution, and taking a result
out of XLA waits until it is computed, so neither reads memory that the other is still writing
or reuses memory that the other is still reading.
"""

import functools
import importlib.util
import threading
from typing import Any

import torch

from dynaxla.compat import xla
from dynaxla.compat.tensors import float32_precision
from dynaxla.errors import DynaxlaError
from dynaxla.settings import Settings
from dynaxla.targets import forks
from dynaxla.targets.base import CostModel, Target

_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")
_ALIGNMENT = 256
_client_lock = threading.Lock()


@functools.cache
def _device(index: int) -> xla.Device:
    if torch.version.hip:
        raise DynaxlaError("dynaxla runs on the CPU and on NVIDIA's GPUs, but not with ROCm")
    plugin = next(filter(importlib.util.find_spec, _PLUGINS), None)
    if plugin is None:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise DynaxlaError(
            "CUDA tensors need JAX's CUDA plugin, which is not installed. Install dynaxla's "
            f"`cuda` extra, or run: pip install 'jax[cuda{major}]'"
        )
    if not xla.start_cuda_plugin():
        raise DynaxlaError(
            f"{plugin} is installed but did not start; JAX has logged why. It needs an NVIDIA "
            "driver for its CUDA version, and the same version number as jaxlib"
        )
    return xla.make_cuda_client(index).local_devices()[0]


class CUDA(Target):
    name = "cuda"
    # From the data sheets of data-center cards, in float32.
    cost_model = CostModel(flops=30e12, weight_bytes=1.5e12, activation_bytes=1.5e12)

    def flags(self, settings: Settings) -> dict[str, Any]:
        deterministic = {"xla_gpu_deterministic_ops": True} if settings.deterministic else {}
        return super().flags(settings) | deterministic

    def precisions(self) -> tuple[str, str]:
        return float32_precision("cuda", "matmul"), float32_precision("cuda", "conv")

    def xla_device(self, device: str, threads: int) -> xla.Device:
        forks.note_xla_started()
        with _client_lock:
            return _device(torch.device(device).index)

    def devices(self) -> list[str]:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]

    def to_buffer(self, tensor: torch.Tensor, xla_device: xla.Device) -> xla.Buffer:
        """XLA's GPU client copies nothing by itself."""
        if tensor.is_cpu:
            tensor = tensor.to(torch.device("cuda", xla_device.local_hardware_id))
        elif tensor.data_ptr() % _ALIGNMENT:
            tensor = tensor.clone()
        return super().to_buffer(tensor, xla_device)

    def wait_for_torch(self, device: str) -> None:
        torch.cuda.current_stream(device).synchronize()
