"""PJRT devices with memory of their own, alone or as a mesh. The tensors stay on the CPU."""

import ctypes
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch

from dynaxla import events
from dynaxla.compat import pjrt, xla
from dynaxla.compat.tensors import address_of
from dynaxla.devices import cuda
from dynaxla.devices.base import Device
from dynaxla.devices.cpu import CPUDevice
from dynaxla.errors import DynaxlaError
from dynaxla.targets import HOST


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """JAX has taught NumPy bfloat16 and the float8 types, under torch's names."""
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _memory_of(tensor: torch.Tensor) -> np.ndarray:
    """A dense tensor as an array. `numpy()` would count as a write, and forbid later resizing."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(address_of(tensor))
    return np.frombuffer(memoryview(memory), _numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def _plugin_client(platform: str) -> xla.Client:
    if platform == "tpu" and not pjrt.has_libtpu():
        raise DynaxlaError(
            "device 'tpu' needs libtpu, which is not installed. On a TPU machine, run: "
            "pip install 'jax[tpu]'. Elsewhere, dynaxla.preview('tpu', ...) shows what would run"
        )
    if platform not in pjrt.platforms():
        raise DynaxlaError(
            f"no PJRT plugin for device {platform!r} is installed. Install its vendor's plugin for "
            f"JAX with pip, or set PJRT_NAMES_AND_LIBRARY_PATHS={platform}:/path/to/plugin.so. "
            "dynaxla knows 'cpu', 'cuda' (pip install 'jax[cuda13]') and 'tpu' ('jax[tpu]')"
        )
    try:
        return pjrt.make_client(platform)
    except Exception as error:
        raise DynaxlaError(f"the PJRT plugin for {platform!r} did not start: {error}") from error


@functools.cache
def _client(platform: str, cpu_devices: int) -> xla.Client:
    """The CPU has as many devices as are asked for."""
    if platform == HOST:
        return xla.make_cpu_client(torch.get_num_threads(), cpu_devices, asynchronous=True)
    return cuda.client() if platform == "cuda" else _plugin_client(platform)


class RemoteDevice(Device):
    """Its handle is a `Mesh`, even of one device."""

    is_remote = True

    def __init__(self, platform: str, first: int, axes: pjrt.Axes) -> None:
        end = first + pjrt.device_count(axes)
        found = _client(platform, end if platform == HOST else 0).local_devices()
        if len(found) < end:
            raise DynaxlaError(
                f"the options 'device' and 'mesh' need {end} {platform} devices, "
                f"but this machine has {len(found)}"
            )
        super().__init__(HOST, pjrt.Mesh(tuple(found[first:end]), axes))
        kinds: dict[str, type[Device]] = {HOST: CPUDevice, "cuda": cuda.CUDADevice}
        self._kind = kinds.get(platform, Device)
        self._placement = functools.cache(functools.partial(pjrt.Placement, self.handle))

    def key_parts(self) -> dict[str, str]:
        return super().key_parts() | self._kind.machine_parts()

    def put(self, tensor: torch.Tensor, sharding: pjrt.Sharding = ()) -> xla.Buffer:
        buffer, moved = self._placement(sharding).upload(_memory_of(tensor))
        events.count("uploaded_bytes", moved)
        return buffer

    donate = put

    def get(self, buffer: pjrt.Result) -> torch.Tensor:
        dtype = getattr(torch, buffer.dtype.name)
        tensor = torch.empty(buffer.layout.shape, dtype=dtype, device=HOST)
        buffer.download(_memory_of(tensor))
        events.count("downloaded_bytes", tensor.nbytes)
        return tensor

    def failed_check(self, flags: Sequence[pjrt.Result]) -> int:
        """On a mesh, each check has flags of its own, split as its operands are."""
        return next((int(flag.max()) for flag in map(self.get, flags) if flag.any()), 0)
