"""One call of a warm-up: how programs run during it, and what it learns from them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from dynaxla.compiler import records
from dynaxla.compiler.records import GraphRecord, PlanRecord
from dynaxla.runtime import hooks
from dynaxla.runtime.aten import Slots, Step
from dynaxla.runtime.hooks import Stage, Subject
from dynaxla.runtime.segment import SegmentRunner


class Visit(NamedTuple):
    """One run of a plan."""

    graph: GraphRecord
    plan: PlanRecord
    values: dict[str, int]
    """Of the symbols that do not depend on data."""
    is_ready: Callable[[dict[str, int]], bool]
    """Whether a run with other values would find all its executables."""


_current: ContextVar["Probe | None"] = ContextVar("probe", default=None)


class Probe:
    def __init__(self, compiles: bool, slowdown: float) -> None:
        self.compiles = compiles
        """If not, the call is only to make Dynamo trace, and runs in ATen."""
        self.slowdown = slowdown
        """An executable that is at most this much slower than the work needs is good enough."""
        self.visits: list[Visit] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token, expecting = _current.set(self), records.are_expected.set(True)
        try:
            with hooks.installed(self._hook):
                yield
        finally:
            _current.reset(token)
            records.are_expected.reset(expecting)

    def _hook(self, subject: Subject, stages: list[Stage]) -> list[Stage]:
        # Other threads go on serving.
        if _current.get() is not self or not stages:
            return stages
        plan, record, graph = subject
        of_inputs = set(graph.axes.values())
        wanted = {
            name: info.var.index
            for name, info in plan.symbols.items()
            if not info.unbacked or name in of_inputs
        }
        runners = [stage.planned for stage in stages if isinstance(stage.planned, SegmentRunner)]
        *earlier, last = [
            stage._replace(freed=[index for index in stage.freed if index not in wanted.values()])
            for stage in hooks.for_segments(stages, self._step)
        ]

        def visit(slots: Slots) -> None:
            last.run(slots)
            values = {name: slots[index] for name, index in wanted.items()}
            self.visits.append(
                Visit(graph, record, values, functools.partial(self._ready, runners))
            )

        return [*earlier, last._replace(run=visit)]

    def _step(self, runner: SegmentRunner, _: Step) -> Step:
        def run(slots: Slots) -> None:
            if self.compiles:
                runner.run(slots, self.slowdown)
            else:
                runner.compiler.observe(runner.values(slots))
                runner.replay(slots)

        return run

    def _ready(self, runners: list[SegmentRunner], values: dict[str, int]) -> bool:
        """As far as these sizes tell."""
        return all(
            runner.compiler.has_ready(runner.request(values, self.slowdown))
            for runner in runners
            if values.keys() >= set(runner.compiler.segment.sizing)
        )
