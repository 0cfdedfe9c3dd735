"""An executable as bytes, together with the object code of the kernels that it calls."""

from collections.abc import Mapping
from typing import Any

import msgspec

from dynaxla import hlo
from dynaxla.compat import serialized, xla
from dynaxla.kernels import library


def dump(device: xla.Device, loaded: xla.LoadedExecutable, module: hlo.Module) -> bytes:
    kernels = library.provide(module.kernels)
    return msgspec.msgpack.encode((kernels, serialized.dump(device, loaded)))


def load(device: xla.Device, data: bytes, flags: Mapping[str, Any]) -> xla.LoadedExecutable:
    """The key of an entry covers this package's source, so no other release's bytes get here."""
    kernels, executable = msgspec.msgpack.decode(data, type=tuple[dict[str, bytes], bytes])
    library.restore(kernels)
    return serialized.load(device, executable, flags)
