"""One call of a warm-up: how programs run during it, and what it learns from them."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from dynaxla.compiler.records import GraphRecord, PlanRecord, Variant
from dynaxla.compiler.service import Request, SegmentCompiler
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


Mode = Literal["trace", "plan", "run"]
"""The first two run in ATen. The second notes the executables that the call would need."""
Needs = defaultdict[SegmentCompiler, dict[Variant, Request]]

_current: ContextVar["Probe | None"] = ContextVar("probe", default=None)


class Probe:
    def __init__(self, mode: Mode, slowdown: float, needs: Needs) -> None:
        self.mode, self.needs = mode, needs
        self.slowdown = slowdown
        """An executable that is at most this much slower than the work needs is good enough."""
        self.visits: list[Visit] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with hooks.installed(self._hook):
                yield
        finally:
            _current.reset(token)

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
            if self.mode == "run":
                runner.run(slots, self.slowdown)
                return
            runner.compiler.observe(runner.values(slots))
            if self.mode == "plan":
                request, own = runner.request_for(slots, self.slowdown), self.needs[runner.compiler]
                if variant := runner.compiler.lacks(request, own):
                    own[variant] = request
            runner.replay(slots)

        return run

    def _ready(self, runners: list[SegmentRunner], values: dict[str, int]) -> bool:
        """As far as these sizes tell."""
        return not any(
            runner.compiler.lacks(
                runner.request(values, self.slowdown), self.needs[runner.compiler]
            )
            for runner in runners
            if values.keys() >= set(runner.compiler.segment.sizing)
        )
