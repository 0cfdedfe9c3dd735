"""XLA's executables as bytes, and what they depend on."""

from collections.abc import Mapping
from typing import Any

from dynaxla.compat import lapack
from dynaxla.compat.xla import Device, LoadedExecutable, compile_options

# Only now: XLA prints a start-up log unless `xla` has been imported first.
import jaxlib  # isort: skip
from jaxlib import xla_client  # isort: skip


JAXLIB_VERSION = jaxlib.__version__


def dump(device: Device, loaded: LoadedExecutable) -> bytes:
    return device.client.serialize_executable(loaded)


def load(device: Device, code: bytes, flags: Mapping[str, Any]) -> LoadedExecutable:
    if lapack.KERNEL_PREFIX.encode() in code:
        lapack.initialize()
    options = compile_options(flags)
    return device.client.deserialize_executable(code, xla_client.DeviceList((device,)), options)
