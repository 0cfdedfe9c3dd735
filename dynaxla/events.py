"""Process-wide counters, and whoever listens for compilations."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dynaxla import locks


@dataclass
class Stats:
    """What dynaxla has done since the process started, or since `reset_stats`.

    Fields can be read as attributes or by name, as in ``stats()["graphs"]``.
    """

    graphs: int = 0
    """Graphs received from Dynamo: one per guard set."""
    xla_compiles: int = 0
    disk_hits: int = 0
    executions: int = 0
    """Runs of an XLA segment."""
    uploaded_bytes: int = 0
    """Copied to a `dynaxla.device`, or to one that the options name, weights included."""
    downloaded_bytes: int = 0
    weight_uploads: int = 0
    """Times that a parameter or buffer was copied there."""
    device_bytes: int = 0
    """What this process's tensors hold now on resident devices. No reset zeroes it."""
    fallback_ops: dict[str, int] = field(default_factory=dict)
    """Calls that ran in ATen, by op. Views, host steps, seeds and write-backs do not count."""
    delegated_ops: dict[str, int] = field(default_factory=dict)
    """Calls given to ATen for speed although they have a rule, by op."""
    served_in_aten: int = 0
    """Runs of a segment in ATen, while XLA compiled it in the background."""
    served_by_larger_bucket: int = 0
    """Those of the `executions` that used a larger bucket, for lack of a tight one."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


listeners: list[Callable[[Any], None]] = []
"""Each is called with the record of a new graph, and again after each of its executables."""

gauges: dict[str, Callable[[], int]] = {}
"""The fields of `Stats` that are measured when they are asked for."""

last_failure = ""
"""The error of the latest graph that was received and could not be planned."""

_lock = locks.new()
_totals: dict[str, int] = defaultdict(int)
_by_op: dict[str, dict[str, int]] = {"fallback_ops": {}, "delegated_ops": {}}


@contextlib.contextmanager
def noting_failure() -> Iterator[None]:
    global last_failure
    try:
        yield
    except Exception as error:
        last_failure = f"{type(error).__name__}: {error}".splitlines()[0]
        raise


def count(counter: str, amount: int = 1) -> None:
    with _lock:
        _totals[counter] += amount


def count_op(counter: str, op: str) -> None:
    with _lock:
        calls = _by_op[counter]
        calls[op] = calls.get(op, 0) + 1


def stats() -> Stats:
    """Return a snapshot of the process-wide counters."""
    with _lock:
        fields: dict[str, Any] = {**_totals, **copy.deepcopy(_by_op)}
    fields |= {name: read() for name, read in gauges.items()}
    return Stats(**fields)


def reset_stats() -> None:
    """Set every counter to zero. Compiled code is kept."""
    with _lock:
        _totals.clear()
        for calls in _by_op.values():
            calls.clear()
