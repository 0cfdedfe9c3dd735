"""Run a Plan, step by step."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import targets
from dynaxla.compat.forward_ad import has_tangents
from dynaxla.compat.observers import profiler_is_on
from dynaxla.compat.tensors import address_of
from dynaxla.compiler.records import GraphRecord, PlanRecord
from dynaxla.compiler.service import Observer, SegmentCompiler
from dynaxla.ir.plan import Node, Plan, Segment
from dynaxla.runtime import aten, weights
from dynaxla.runtime.aten import Slots, Step
from dynaxla.runtime.integers import range_checked
from dynaxla.runtime.remote import runner_type
from dynaxla.runtime.segment import SegmentRunner
from dynaxla.targets import forks


def _last_uses(plan: Plan) -> list[list[int]]:
    """For each step, the slots that can be emptied after it."""
    last = {}
    for position, step in enumerate(plan.steps):
        if isinstance(step, Segment):
            touched = [*step.inputs, *step.outputs, *(info.var for info in step.symbols.values())]
        else:
            touched = [*plan.needs(step), *step.results]
        last.update(dict.fromkeys(touched, position))
    kept = set(plan.output_vars())
    freed: list[list[int]] = [[] for _ in plan.steps]
    for var, position in last.items():
        if var not in kept:
            freed[position].append(var.index)
    return freed


def _run_watched(runner: SegmentRunner, step: Step, slots: Slots) -> None:
    """Run a segment under the profiler, or in a forked child."""
    with torch.profiler.record_function(f"dynaxla::{runner.segment.name}"):
        (runner.run_in_aten if forks.xla_is_lost else step)(slots)


class Program:
    """The callable that AOTAutograd gets for a graph."""

    def __init__(
        self,
        plan: Plan,
        graph: GraphRecord,
        observer: Observer,
        wrap: Callable[[SegmentRunner], Step],
    ) -> None:
        """`wrap` gives the step for a segment: its runner, or something around that."""
        self.plan = plan
        self.record = PlanRecord(plan.name, [], [s for s in plan.steps if isinstance(s, Node)])
        graph.plans[plan.name] = self.record
        self.steps: list[tuple[Step, list[int]]] = []
        self.watched_steps: list[tuple[Step, list[int]]] = []
        for planned, freed in zip(plan.steps, _last_uses(plan), strict=True):
            step: Step
            if isinstance(planned, Segment):
                compiler = SegmentCompiler(planned, graph.options, observer)
                self.record.segments.append(compiler.record)
                runner = runner_type(planned)(compiler, plan.settings, plan.parameters)
                step = range_checked(planned, wrap(runner), runner.run_in_aten)
                watched: Step = functools.partial(_run_watched, runner, step)
            else:
                step = watched = aten.step_for(planned, plan.symbols)
            self.steps.append((step, freed))
            self.watched_steps.append((watched, freed))
        # The inputs have the first slots.
        self.other_slots: list[Any] = [None] * (plan.slot_count - len(plan.graph.inputs))
        for var, value in plan.constants.items():
            self.other_slots[var.index - len(plan.graph.inputs)] = value
        self.read_outputs = aten.reader(list(plan.graph.outputs), plan.symbols)
        self.alignment = max((targets.named(s.target).alignment for s in plan.segments), default=0)
        on_host = [var.index for var in plan.parameters if var.tensor.device == targets.HOST]
        self.parameters = on_host if self.alignment else []
        self.probe_address = 0

    def __call__(self, arguments: list[Any]) -> list[Any]:
        slots = arguments + self.other_slots
        # Emptying the caller's list lets each saved activation go after its last use.
        arguments.clear()
        self.record.calls += 1
        if has_tangents(slots) and self.record.segments:
            raise NotImplementedError(
                f"{self.plan.name} was given a forward-mode tangent, which dynaxla cannot carry "
                "through XLA. Call torch.func.jvp inside the compiled function, or run this call "
                "under torch.compiler.set_stance('force_eager')."
            )
        if forks.xla_is_lost and self.record.segments:
            return self._run_forked(slots)
        if self.parameters and self._probe(slots) != self.probe_address:
            self._realign(slots)
        for step, freed in self.watched_steps if profiler_is_on() else self.steps:
            step(slots)
            for index in freed:
                slots[index] = None
        return self.read_outputs(slots)

    def _run_forked(self, slots: Slots) -> list[Any]:
        with forks.standing_in():
            for step, _ in self.watched_steps:
                step(slots)
        return self.read_outputs(slots)

    def _probe(self, slots: Slots) -> int:
        try:
            return address_of(slots[self.parameters[-1]])
        except RuntimeError:
            return 0

    def _realign(self, slots: list[Any]) -> None:
        """Runs on the first call, and again when the weights are another model's or reloaded."""
        weights.realign([slots[index] for index in self.parameters], self.alignment)
        self.probe_address = self._probe(slots)
