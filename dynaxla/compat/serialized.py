"""XLA's executables as bytes, and what they depend on."""

from collections.abc import Mapping
from typing import Any

from dynaxla.compat import lapack
from dynaxla.compat.pjrt import MeshExecutable
from dynaxla.compat.xla import Device, LoadedExecutable, load_on

# Only now: XLA prints a start-up log unless `xla` has been imported first.
import jaxlib  # isort: skip


JAXLIB_VERSION = jaxlib.__version__


def dump(device: Device, loaded: LoadedExecutable) -> bytes:
    plain = loaded.loaded if isinstance(loaded, MeshExecutable) else loaded
    return device.client.serialize_executable(plain)


def load(device: Device, code: bytes, flags: Mapping[str, Any]) -> LoadedExecutable:
    if lapack.KERNEL_PREFIX.encode() in code:
        lapack.initialize()
    return load_on(device, flags, device.client.deserialize_executable, code)
