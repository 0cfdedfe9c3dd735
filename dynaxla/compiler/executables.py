"""Get the executable for a segment at given sizes: from disk, or else from XLA."""

import dataclasses
import functools
import itertools
import logging
import re
import sys
import threading
import time
import weakref
from pathlib import Path

from dynaxla import events, hlo
from dynaxla.cache import entry, keys
from dynaxla.cache.entry import Entry, Header
from dynaxla.compat import serialized, xla
from dynaxla.compiler import disk
from dynaxla.compiler.records import ExecutableRecord
from dynaxla.errors import CompilationError
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.lowering.segment import Module, lower, node_at
from dynaxla.options import Options, executable_limit
from dynaxla.runtime import forks
from dynaxla.runtime.flags import compile_flags

log = logging.getLogger("dynaxla")

_LOCATION = re.compile(r"[\w.]+#\d+")

clock = itertools.count()


@dataclasses.dataclass(eq=False)
class Executable:
    loaded: xla.LoadedExecutable | None
    """None once it has been unloaded to make room."""
    checks: tuple[hlo.Check, ...]
    record: ExecutableRecord
    result_makers: list[xla.ResultMaker] = dataclasses.field(default_factory=list)
    mappings: int = 0
    last_used: int = dataclasses.field(default_factory=clock.__next__)


_live: weakref.WeakSet[Executable] = weakref.WeakSet()
_live_lock = threading.Lock()
_devices: set[xla.Device] = set()
forks.keep_alive.append(lambda: [*_devices, *(executable.loaded for executable in _live)])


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


def _admit(executable: Executable) -> None:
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


class Supplier:
    """Supplies the executables of one segment."""

    def __init__(self, segment: Segment, options: Options) -> None:
        self.segment = segment
        self.options = options

    @functools.cached_property
    def _segment_parts(self) -> tuple[str, str]:
        return keys.segment_parts(self.segment)

    def get(self, sizing: Sizing, device: xla.Device, threads: int) -> Executable:
        record, start = ExecutableRecord(sizing, threads), time.perf_counter()
        _devices.add(device)
        mappings_before = _count_mappings()
        if disk.is_on(self.options):
            executable = self._through_disk(record, device)
        else:
            record.miss = "it is off"
            module = self._lower(sizing)
            executable = Executable(self._compile(module, device), module.checks, record)
        executable.mappings = max(_count_mappings() - mappings_before, 0)
        record.seconds = time.perf_counter() - start
        _admit(executable)
        return executable

    def _through_disk(self, record: ExecutableRecord, device: xla.Device) -> Executable:
        segment, sizing, cache = self.segment, record.sizing, disk.current()
        flags = compile_flags(segment.device)
        target = serialized.target(device) | {"threads": str(record.threads)}
        parts = keys.parts(self._segment_parts, sizing, self.options, target, flags)
        record.key = entry.key_of(parts)
        found, record.miss = cache.load(record.key)
        if found:
            try:
                loaded = serialized.load(device, found.code, flags)
            except Exception as error:
                record.miss = f"XLA could not load the entry: {error}"
            else:
                record.origin = "disk"
                events.count("disk_hits")
                return Executable(loaded, tuple(hlo.Check(*c) for c in found.header.checks), record)
        if not record.miss and (events.listeners or log.isEnabledFor(logging.DEBUG)):
            record.miss = cache.explain_miss(segment.name, parts)
        module = self._lower(sizing)
        loaded = self._compile(module, device)
        try:
            code = serialized.dump(device, loaded)
        except Exception as error:
            record.miss = f"XLA cannot store this executable: {error}"
        else:
            checks = [list(dataclasses.astuple(check)) for check in module.checks]
            shapes, now = keys.shapes_text(segment, sizing), time.time()
            header = Header(segment.name, shapes, parts, checks, now, now - record.started)
            cache.save(record.key, Entry.of(header, module.text, code))
        return Executable(loaded, module.checks, record)

    def _lower(self, sizing: Sizing) -> Module:
        start = time.perf_counter()
        module = lower(self.segment, sizing)
        log.debug("lowered %s in %.3f s", self.segment.name, time.perf_counter() - start)
        return module

    def _compile(self, module: Module, device: xla.Device) -> xla.LoadedExecutable:
        segment = self.segment
        try:
            loaded = xla.compile_module(device, module.text, compile_flags(segment.device))
        except Exception as error:
            found = _LOCATION.search(str(error))
            culprit = node_at(segment, found[0]).describe() if found else _extent(segment)
            raise CompilationError(f"XLA could not compile {culprit}\n{error}") from error
        events.count("xla_compiles")
        return loaded


def _extent(segment: Segment) -> str:
    return f"the ops from {segment.nodes[0].describe()}\nto {segment.nodes[-1].describe()}"
