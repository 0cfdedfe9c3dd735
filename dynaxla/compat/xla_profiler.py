"""XLA's own account of an execution, from jaxlib's profiler."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from dynaxla.compat.xla import LoadedExecutable

# Only now: XLA prints a start-up log unless `xla` has been imported first.
import jaxlib._profile_data  # isort: skip
import jaxlib._profiler  # isort: skip

_MARKER = "dynaxla"
_TASK_STOPS = "ThreadpoolListener::StopRegion"


class Span(NamedTuple):
    """The run of one instruction, in seconds since the recording began."""

    instruction: str
    start: float
    end: float


def optimized_text(loaded: LoadedExecutable) -> str:
    return loaded.hlo_modules()[0].to_string()


def _spans(data: Any) -> list[Span]:
    """A thunk that goes on in other threads ends with a second event, which quotes its number.

    The task that finishes it first runs all that was waiting for it, and only then reports the end.
    """
    origin = 0.0
    begun: list[tuple[str, float, float, int]] = []
    ended: dict[int | None, float] = {}
    for line in (line for plane in data.planes for line in plane.lines):
        first_of_task, last_to_end = len(begun), None
        for event in line.events:
            if event.name == _MARKER:
                origin = event.start_ns
            elif event.name.startswith("end: "):
                last_to_end = dict(event.stats).get("_c")
                ended[last_to_end] = event.end_ns
            elif event.name == _TASK_STOPS:
                if begun[first_of_task:]:
                    ended[last_to_end] = begun[first_of_task][1]
                first_of_task, last_to_end = len(begun), None
            elif not event.name.startswith("Threadpool") and "hlo_op" in (
                stats := dict(event.stats)
            ):
                begun.append((stats["hlo_op"], event.start_ns, event.end_ns, stats.get("_p", -1)))
    return [
        Span(name, (start - origin) / 1e9, (max(end, ended.get(number, end)) - origin) / 1e9)
        for name, start, end, number in begun
    ]


@contextlib.contextmanager
def recording() -> Iterator[list[Span]]:
    """The list is filled on leaving. It stays empty if another session has the profiler."""
    options, spans = jaxlib._profiler.ProfileOptions(), list[Span]()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    session = jaxlib._profiler.ProfilerSession(options)
    try:
        with jaxlib._profiler.TraceMe(_MARKER):
            yield spans
    finally:
        with contextlib.suppress(RuntimeError):
            spans += _spans(session.stop_and_get_profile_data())
