"""What was compiled and how often it ran, for logs and reports.

A record belongs to the code that it describes and goes when that does. None holds a weight or an
activation, so a listener may keep them.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dynaxla import events
from dynaxla.compat.dynamo import Frame
from dynaxla.ir.plan import Node, Segment, Sizing
from dynaxla.options import Options
from dynaxla.settings import Settings

_EXECUTABLES_PER_SEGMENT = 256


class Variant(NamedTuple):
    """What tells one executable of a segment from another."""

    sizing: Sizing
    threads: int
    settings: Settings


@dataclass(eq=False, slots=True)
class ExecutableRecord:
    variant: Variant
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    origin: Literal["compiled", "disk"] = "compiled"
    key: str = ""
    miss: str = ""
    """Why the disk cache did not have it."""
    cause: str = ""
    """Why an earlier executable would not do; empty for a segment's first."""
    remedy: str = ""
    runs: int = 0


@dataclass(eq=False)
class SegmentRecord:
    segment: Segment
    executables: deque[ExecutableRecord] = field(
        default_factory=lambda: deque(maxlen=_EXECUTABLES_PER_SEGMENT)
    )


@dataclass(eq=False, slots=True)
class PlanRecord:
    name: str
    segments: list[SegmentRecord]
    other_steps: list[Node]
    calls: int = 0


@dataclass(eq=False)
class GraphRecord:
    """One guard set."""

    frame: Frame
    options: Options
    trigger: str = ""
    """The guard whose failure made Dynamo compile again."""
    breaks: list[tuple[str, str]] = field(default_factory=list)
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    """Spent on tracing and planning; each executable has its own."""
    plan_cache: str = ""
    plans: dict[str, PlanRecord] = field(default_factory=dict)
    """The forward plan, then the backward."""

    @property
    def calls(self) -> int:
        return next((plan.calls for plan in self.plans.values()), 0)


live: weakref.WeakSet[GraphRecord] = weakref.WeakSet()
"""The graphs that came from Dynamo and that it still holds."""
before_guards: list[Callable[[GraphRecord], None]] = []
"""Each is called with a new graph while Dynamo still takes guards for it."""


def announce(graph: GraphRecord) -> None:
    for listener in list(events.listeners) if graph in live else ():
        listener(graph)
