"""What was compiled and how often it ran, for logs and reports.

A record belongs to the code that it describes and goes when that does. None holds a weight or an
activation, so a listener may keep them.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dynaxla import events
from dynaxla.compat.frames import Frame
from dynaxla.ir.plan import Node, Plan, Segment, Sizing, TensorType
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
    is_warm_up: bool = False


@dataclass(eq=False)
class SegmentRecord:
    segment: Segment
    executables: deque[ExecutableRecord] = field(
        default_factory=lambda: deque(maxlen=_EXECUTABLES_PER_SEGMENT)
    )
    served_in_aten: int = 0
    served_by_larger_bucket: int = 0
    queued: set[Variant] = field(default_factory=set)
    """What is being compiled in the background, or waits for that."""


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
    """Spent in Dynamo, on tracing and on planning; each executable has its own."""
    follows_tracing: bool = False
    """Its first call comes straight from Dynamo, which a precompiled graph's does not."""
    made_by: str = ""
    """The library function, such as generate, that made the arguments and called the function."""
    arguments: frozenset[str] = frozenset()
    """The names of those that are not None."""
    new_arguments: str = ""
    """How they differ from those of the nearest earlier graph, in words."""
    is_dynamic: bool = False
    """It was compiled with ``dynamic=True``."""
    is_inner: bool = False
    """Its arguments were made inside the compiled function, before a graph break."""
    is_warm_up: bool = False
    is_duplicate: bool = False
    """Dynamo overlooked a graph for this call, which another thread was making or using."""
    axes: dict[str, str] = field(default_factory=dict)
    """The symbol of each axis of each input, as in ``{"x[0]": "", "x[1]": "s0"}``."""
    accepts: Callable[[Mapping[str, int]], bool] = lambda values: True
    """Whether Dynamo's guards on sizes hold for these values of the symbols."""
    plan_cache: str = ""
    plans: dict[str, PlanRecord] = field(default_factory=dict)
    """The forward plan, then the backward."""

    @property
    def calls(self) -> int:
        return next((plan.calls for plan in self.plans.values()), 0)

    @property
    def function(self) -> Hashable:
        """The same for all guard sets of one function."""
        return self.frame.file, self.frame.line, self.frame.name

    def name_axes(self, forward: Plan) -> None:
        for var in forward.graph.inputs:
            if var.name and isinstance(var.type, TensorType):
                for axis, dim in enumerate(var.type.shape):
                    symbol = str(dim) if str(dim) in forward.symbols else ""
                    for index in (axis, axis - len(var.type.shape)):
                        self.axes[f"{var.name}[{index}]"] = symbol


live: weakref.WeakSet[GraphRecord] = weakref.WeakSet()
"""The graphs that came from Dynamo and that it still holds."""
are_expected: ContextVar[bool] = ContextVar("are_expected", default=False)
"""The user has asked for the compilations that now happen, so none deserves a warning."""
before_guards: list[Callable[[GraphRecord], None]] = []
"""Each is called with a new graph while Dynamo still takes guards for it."""


def announce(graph: GraphRecord) -> None:
    for listener in list(events.listeners) if graph in live else ():
        listener(graph)
