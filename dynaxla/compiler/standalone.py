"""Build a program that belongs to no segment: a bundle's, or that of ops outside a graph."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from dynaxla import events, hlo, options
from dynaxla.cache import entry, keys
from dynaxla.cache.entry import Header
from dynaxla.compat import xla
from dynaxla.compiler import disk
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.records import ExecutableRecord, Variant
from dynaxla.devices import Device
from dynaxla.errors import CompilationError


def _compile(
    name: str, code: Any, device: Device, flags: Mapping[str, Any]
) -> xla.LoadedExecutable:
    try:
        loaded = device.compile(code, flags)
    except Exception as error:
        raise CompilationError(f"XLA could not compile {name}\n{error}") from error
    events.count("xla_compiles")
    return loaded


def build(
    name: str,
    code: hlo.Module | bytes,
    checks: Sequence[hlo.Check],
    device: Device,
    variant: Variant,
    flags: Mapping[str, Any],
) -> Executable:
    """From the disk cache if it is there. Bytes are a portable artifact."""
    record = ExecutableRecord(variant)
    if not disk.is_on(options.resolve()):
        return Executable(name, device, _compile(name, code, device, flags), tuple(checks), record)
    module = code if isinstance(code, hlo.Module) else None
    machine = device.key_parts() | {"threads": str(variant.threads)}
    parts = {"graph": keys.digest(code if isinstance(code, bytes) else code.text)}
    parts |= keys.environment(variant.settings, machine, flags)
    key, cache = entry.key_of(parts), disk.current()
    if (loaded := cache.load_executable(key, device, flags)[0]) is None:
        loaded, now = _compile(name, code, device, flags), time.time()
        header = Header(name, "", parts, [], now, now - record.started)
        cache.save_executable(key, header, device, loaded, module)
    return Executable(name, device, loaded, tuple(checks), record)
