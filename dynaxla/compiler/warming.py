"""What `dynaxla.warmup` tells the calls that it makes, and learns from them."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from dynaxla.compiler.records import GraphRecord, PlanRecord


class Visit(NamedTuple):
    """One run of a plan."""

    graph: GraphRecord
    plan: PlanRecord
    values: dict[str, int]
    """Of the symbols that do not depend on data."""
    is_ready: Callable[[dict[str, int]], bool]
    """Whether a run with other values would find all its executables."""


@dataclass(eq=False)
class Probe:
    """One call."""

    compiles: bool
    """If not, it is only to make Dynamo trace, and runs in ATen."""
    slowdown: float
    """An executable that is at most this much slower than the work needs is good enough."""
    visits: list[Visit] = field(default_factory=list)


probe: ContextVar[Probe | None] = ContextVar("probe", default=None)
