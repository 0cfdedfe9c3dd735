"""Loaded executables, and the limits on how many there are."""

import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

from dynaxla import hlo, locks
from dynaxla.compat import xla
from dynaxla.compiler.records import ExecutableRecord
from dynaxla.devices import forks
from dynaxla.options import executable_limit

clock = itertools.count()


@dataclasses.dataclass(eq=False)
class Executable:
    loaded: xla.LoadedExecutable | None
    """None once it has been unloaded to make room."""
    checks: tuple[hlo.Check, ...]
    device: xla.Device
    record: ExecutableRecord
    result_makers: list[xla.ResultMaker] = dataclasses.field(default_factory=list)
    large_buffers: list[int] | None = None
    """The bytes of each that a run allocates; known after the first."""
    run_seconds: float = 0.0
    """Of its last run."""
    mappings: int = 0
    last_used: int = dataclasses.field(default_factory=clock.__next__)


_live: weakref.WeakSet[Executable] = weakref.WeakSet()
_live_lock = locks.new()
_devices: set[xla.Device] = set()
forks.keep_alive.append(lambda: [*_devices, *(executable.loaded for executable in _live)])


def loaded_for(record: ExecutableRecord) -> xla.LoadedExecutable | None:
    with _live_lock:
        return next((each.loaded for each in _live if each.record is record), None)


def _count_mappings() -> int:
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


@functools.cache
def _mapping_budget() -> int:
    """A process that runs out of memory mappings aborts, and XLA takes some for each kernel."""
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text()) // 2
    except (OSError, ValueError):
        return sys.maxsize


def _make_room(executable: Executable) -> None:
    """Unload the least recently used executables, until the new one is within the limits."""
    with _live_lock:
        limit, others = executable_limit(), sorted(_live, key=lambda other: -other.last_used)
        mappings = executable.mappings + sum(other.mappings for other in others)
        while others and (len(others) >= limit or mappings > _mapping_budget()):
            oldest = others.pop()
            _live.remove(oldest)
            oldest.loaded = None
            mappings -= oldest.mappings
        _live.add(executable)


def admit(
    load: Callable[[], tuple[xla.LoadedExecutable, tuple[hlo.Check, ...]]],
    device: xla.Device,
    record: ExecutableRecord,
) -> Executable:
    """Call `load`, and count its executable against the limits."""
    _devices.add(device)
    mappings_before = _count_mappings()
    executable = Executable(*load(), device, record)
    executable.mappings = max(_count_mappings() - mappings_before, 0)
    _make_room(executable)
    return executable
