"""PJRT devices with memory of their own, alone or as a mesh."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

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
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """JAX has taught NumPy bfloat16 and the float8 types, under torch's names."""
    return jnp.dtype(str(dtype).removeprefix("torch."))


def memory_of(tensor: torch.Tensor) -> np.ndarray:
    """A dense tensor as an array. `numpy()` would count as a write, and forbid later resizing."""
    assert tensor.is_cpu or not tensor.numel(), (
        "any other tensor's address is no memory of this process"
    )
    memory = (ctypes.c_char * tensor.nbytes).from_address(address_of(tensor))
    return np.frombuffer(memoryview(memory), numpy_dtype(tensor.dtype)).reshape(tensor.shape)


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
        return pjrt.client_of(platform)
    except Exception as error:
        raise DynaxlaError(f"the PJRT plugin for {platform!r} did not start: {error}") from error


@functools.cache
def client(platform: str, cpu_devices: int) -> xla.Client:
    """The CPU has as many devices as are asked for."""
    if platform == HOST:
        return xla.make_cpu_client(torch.get_num_threads(), cpu_devices, asynchronous=True)
    return cuda.client() if platform == "cuda" else _plugin_client(platform)


def local_mesh(platform: str, first: int, axes: pjrt.Axes) -> pjrt.Mesh:
    end = first + pjrt.device_count(axes)
    found = client(platform, end if platform == HOST else 0).local_devices()
    if len(found) < end:
        raise DynaxlaError(
            f"the options 'device' and 'mesh' need {end} {platform} devices, "
            f"but this machine has {len(found)}"
        )
    return pjrt.Mesh(tuple(found[first:end]), axes)


def sliced(array: Any, box: pjrt.Box) -> Any:
    return array[(*(slice(span.start, span.stop) for span in box), ...)]


class RemoteDevice(Device):
    """Its handle is a `Mesh`, even of one device."""

    is_remote = True

    def __init__(self, platform: str, mesh: pjrt.Mesh) -> None:
        super().__init__(HOST, mesh)
        kinds: dict[str, type[Device]] = {HOST: CPUDevice, "cuda": cuda.CUDADevice}
        self._kind = kinds.get(platform, Device)
        self.placement = functools.cache(functools.partial(pjrt.Placement, self.handle))

    def key_parts(self) -> dict[str, str]:
        places = {"devices": str([device.id for device in self.handle.devices])}
        return super().key_parts() | self._kind.machine_parts() | places

    def put(self, tensor: torch.Tensor, sharding: pjrt.Sharding = ()) -> xla.Buffer:
        whole = memory_of(tensor)
        boxes = self.placement(sharding).boxes(whole.shape) if any(sharding) else None
        parts = [sliced(whole, box) for box in boxes] if boxes else [whole] * len(self.handle.local)
        return self.put_parts(whole.shape, parts, sharding)

    def put_parts(self, shape: Any, parts: Sequence[Any], sharding: pjrt.Sharding) -> xla.Buffer:
        """A copy of each that is a NumPy array, complete when this returns."""
        dense = [np.asarray(x, order="C") if isinstance(x, np.ndarray) else x for x in parts]
        events.count("uploaded_bytes", sum(x.nbytes for x in dense if isinstance(x, np.ndarray)))
        return self.placement(sharding).upload(shape, dense)

    donate = put

    def get(self, buffer: xla.Buffer) -> torch.Tensor:
        """All its parts must be on this process's devices."""
        tensor = torch.empty(buffer.shape, dtype=getattr(torch, buffer.dtype.name), device=HOST)
        for box, part in dict(pjrt.parts_of(buffer)).items():
            sliced(memory_of(tensor), box)[...] = np.asarray(part)
        events.count("downloaded_bytes", tensor.nbytes)
        return tensor

    def failed_check(self, flags: Sequence[xla.Buffer]) -> int:
        """On a mesh, each check may have flags of its own, split as its operands are."""
        return next((int(flag.max()) for flag in map(self.get, flags) if flag.any()), 0)
