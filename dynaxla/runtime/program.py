"""Run a Plan, step by step."""

import functools
from typing import Any

import torch

from dynaxla import events
from dynaxla.compat.forward_ad import has_tangents
from dynaxla.compat.observers import profiler_is_on
from dynaxla.compiler.records import GraphRecord, PlanRecord
from dynaxla.diagnostics.verify import Verifier
from dynaxla.ir.plan import Node, Place, Plan, Segment
from dynaxla.runtime import aten, forks, weights
from dynaxla.runtime.aten import Slots, Step
from dynaxla.runtime.segment import SegmentRunner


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
        if not forks.xla_is_lost:
            step(slots)
            return
        slots_with_temporaries = list(slots)
        runner.run_in_aten(slots_with_temporaries)
    for var in runner.segment.outputs:
        slots[var.index] = slots_with_temporaries[var.index]
    for node in runner.segment.nodes:
        if node.place is Place.XLA:
            events.count_op("fallback_ops", node.op.name)


class Program:
    """The callable that AOTAutograd gets for a graph."""

    def __init__(self, plan: Plan, graph: GraphRecord) -> None:
        self.plan = plan
        self.record = PlanRecord(plan.name, [], [s for s in plan.steps if isinstance(s, Node)])
        graph.plans[plan.name] = self.record
        self.steps: list[tuple[Step, list[int]]] = []
        self.watched_steps: list[tuple[Step, list[int]]] = []
        for planned, freed in zip(plan.steps, _last_uses(plan), strict=True):
            step: Step
            if isinstance(planned, Segment):
                runner = SegmentRunner(planned, graph)
                self.record.segments.append(runner.record)
                step = Verifier(runner) if graph.options.verify else runner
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
        self.parameters = [var.index for var in plan.parameters]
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
        if self.parameters and slots[self.parameters[-1]].data_ptr() != self.probe_address:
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

    def _realign(self, slots: list[Any]) -> None:
        """Runs on the first call, and again when the weights are another model's or reloaded."""
        weights.realign([slots[index] for index in self.parameters])
        self.probe_address = slots[self.parameters[-1]].data_ptr()
