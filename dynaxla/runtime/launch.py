"""Run one executable on buffers: what compiled graphs and bundles share."""

import builtins
import operator
import re
import time
from collections.abc import Callable, Sequence

import torch

from dynaxla import events, hlo
from dynaxla.compat import xla
from dynaxla.compiler.executables import Executable, clock
from dynaxla.runtime.transfer import FromXla, to_tensor
from dynaxla.targets import Target

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")


class Unloaded(Exception):
    """The executable has made room for another, and must be built again."""


class CheckFailed(Exception):
    def __init__(self, check: hlo.Check) -> None:
        self.check = check

    def as_error(self) -> Exception:
        kind = getattr(builtins, self.check.error, None)
        is_error = isinstance(kind, type) and issubclass(kind, Exception)
        return (kind if is_error else RuntimeError)(self.check.message)  # type: ignore[misc]


def read_failure(after_outputs: Sequence[xla.Buffer]) -> int:
    return to_tensor(after_outputs[-1]).item()  # type: ignore[return-value]


def launch(
    name: str,
    target: Target,
    executable: Executable,
    buffers: list[xla.Buffer],
    outputs: Sequence[FromXla],
    read_failure: Callable[[Sequence[xla.Buffer]], int] = read_failure,
) -> list[torch.Tensor]:
    if (loaded := executable.loaded) is None:
        raise Unloaded
    executable.last_used = next(clock)
    try:
        if executable.large_buffers:
            target.reserve_memory(executable.large_buffers)
        target.free_cores(executable.run_seconds)
        start = time.perf_counter()
        results = xla.execute(loaded, buffers, executable.result_makers)
        executable.run_seconds = time.perf_counter() - start
        if executable.large_buffers is None:
            executable.large_buffers = target.pooled_buffers(loaded, results)
        events.count("executions")
        executable.record.runs += 1
        if executable.checks and (failure := read_failure(results[len(outputs) :])):
            raise CheckFailed(executable.checks[failure - 1])
        return [*map(operator.call, outputs, results)]
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        message = f"XLA ran out of memory in {name}: {error}"
    if target.make_room():
        # Without reserving, or the pool would take the memory back.
        executable.large_buffers = []
        return launch(name, target, executable, buffers, outputs, read_failure)
    raise torch.OutOfMemoryError(message)
