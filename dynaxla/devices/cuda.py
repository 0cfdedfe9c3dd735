"""NVIDIA's GPUs, which torch and XLA share. One client serves all of them."""

import functools
from typing import Any

import torch

from dynaxla.compat import cuda_plugin, xla
from dynaxla.compat.pjrt import Sharding
from dynaxla.compat.tensors import address_of
from dynaxla.devices.base import Device, History
from dynaxla.devices.streams import Streams
from dynaxla.errors import DynaxlaError

# XLA would take three quarters of each GPU at once, and never more. It shares them with torch.
_POOL = {"preallocate": False, "memory_fraction": 0.95}
_ALIGNMENT = 256
_streams = Streams()


def options() -> dict[str, Any]:
    asked = cuda_plugin.client_options()
    return asked if asked.get("preallocate") else _POOL | asked


@functools.cache
def client() -> xla.Client:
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


class CUDADevice(Device):
    def __init__(self, home: str) -> None:
        # torch's index is the driver's, while XLA numbers only the devices that it uses.
        found = {device.local_hardware_id: device for device in client().local_devices()}
        if (index := torch.device(home).index) not in found:
            raise DynaxlaError(
                f"XLA sees the GPUs {sorted(found)}, but not {home}; check JAX_CUDA_VISIBLE_DEVICES"
            )
        super().__init__(home, found[index])

    @staticmethod
    def machine_parts() -> dict[str, str]:
        return cuda_plugin.library_versions()

    def put(self, tensor: torch.Tensor, sharding: Sharding = ()) -> xla.Buffer:
        """XLA's GPU client copies nothing by itself."""
        if tensor.is_cpu:
            tensor = tensor.to(self.home)
        elif address_of(tensor) % _ALIGNMENT:
            tensor = tensor.clone()
        return _streams.to_xla(tensor, self.handle)

    def get(self, buffer: xla.Buffer) -> torch.Tensor:
        return _streams.to_torch(buffer)

    def execute(
        self, loaded: xla.LoadedExecutable, buffers: list[xla.Buffer], history: History
    ) -> list[xla.Buffer]:
        _streams.release()
        return super().execute(loaded, buffers, history)

    @staticmethod
    def make_room() -> bool:
        _streams.release(keep_at_most=0)
        indices = range(torch.cuda.device_count())
        reserved = sum(map(torch.cuda.memory_reserved, indices))
        torch.cuda.empty_cache()
        return sum(map(torch.cuda.memory_reserved, indices)) < reserved
