"""Loaded executables: the one way to run them, and the limits on how many there are."""

import builtins
import dataclasses
import functools
import itertools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Sequence

import torch

from dynaxla import events, hlo, locks
from dynaxla.compat import xla
from dynaxla.compiler.records import ExecutableRecord
from dynaxla.devices import forks
from dynaxla.devices.base import Device, History
from dynaxla.devices.transfer import FromXla
from dynaxla.files import system_text
from dynaxla.options import executable_limit

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")
_clock = itertools.count()


class Unloaded(Exception):
    """The executable has made room for another, and must be built again."""


class CheckFailed(Exception):
    def __init__(self, check: hlo.Check) -> None:
        self.check = check

    def as_error(self) -> Exception:
        kind = getattr(builtins, self.check.error, None)
        is_error = isinstance(kind, type) and issubclass(kind, Exception)
        return (kind if is_error else RuntimeError)(self.check.message)  # type: ignore[misc]


@dataclasses.dataclass(eq=False)
class Executable:
    name: str
    device: Device
    loaded: xla.LoadedExecutable | None
    """None once it has been unloaded to make room."""
    checks: tuple[hlo.Check, ...] = ()
    record: ExecutableRecord | None = None
    """For one that belongs to a segment."""
    history: History = dataclasses.field(default_factory=History)
    mappings: int = 0
    last_used: int = dataclasses.field(default_factory=_clock.__next__)

    def launch(self, buffers: list[xla.Buffer]) -> list[xla.Buffer]:
        """Execute. The results may still be pending, and their last may tell of a failed check."""
        if (loaded := self.loaded) is None:
            raise Unloaded
        self.last_used = next(_clock)
        results = self.device.execute(loaded, buffers, self.history)
        if self.record:
            self.record.runs += 1
            events.count("executions")
        return results

    def run(self, buffers: list[xla.Buffer], outputs: Sequence[FromXla]) -> list[torch.Tensor]:
        """Execute, raise for a failed check, and make a tensor of each output's buffer."""
        try:
            results = self.launch(buffers)
            if self.checks and (failure := self.device.failed_check(results[len(outputs) :])):
                raise CheckFailed(self.checks[failure - 1])
            return [*map(operator.call, outputs, results)]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            message = f"XLA ran out of memory in {self.name}: {error}"
        if self.device.make_room():
            # Try again without reserving buffers, or the pool would take the freed memory back.
            self.history.large_buffers = []
            return self.run(buffers, outputs)
        raise torch.OutOfMemoryError(message)


def is_out_of_memory(error: Exception) -> bool:
    return bool(_OUT_OF_MEMORY.search(str(error)))


_live: weakref.WeakSet[Executable] = weakref.WeakSet()
_live_lock = locks.new()
forks.keep_alive.append(lambda: [executable.loaded for executable in _live])


def loaded_for(record: ExecutableRecord) -> xla.LoadedExecutable | None:
    with _live_lock:
        return next((each.loaded for each in _live if each.record is record), None)


def _count_mappings() -> int:
    return system_text("/proc/self/maps").count("\n")


@functools.cache
def _mapping_budget() -> int:
    """A process that runs out of memory mappings aborts, and XLA takes some for each kernel."""
    return int(system_text("/proc/sys/vm/max_map_count") or sys.maxsize) // 2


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


def admit(load: Callable[[], Executable]) -> Executable:
    """Call `load`, and count its executable against the limits."""
    mappings_before = _count_mappings()
    executable = load()
    executable.mappings = max(_count_mappings() - mappings_before, 0)
    _make_room(executable)
    return executable
