"""Run a Plan, step by step."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import events, targets
from dynaxla.compat.forward_ad import has_tangents
from dynaxla.compat.observers import profiler_is_on
from dynaxla.compat.tensors import address_of
from dynaxla.compiler import warming
from dynaxla.compiler.records import GraphRecord, PlanRecord
from dynaxla.compiler.service import Observer, SegmentCompiler
from dynaxla.devices import forks
from dynaxla.ir.plan import Node, Plan, Segment, TensorType
from dynaxla.runtime import aten, weights
from dynaxla.runtime.aten import Slots, Step
from dynaxla.runtime.integers import range_checked
from dynaxla.runtime.remote import runner_type
from dynaxla.runtime.segment import SegmentRunner

# A smaller segment compiles too quickly for a head start to matter.
_NODES_WORTH_PREFETCHING = 200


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


def _returns_loss(forward: Plan) -> bool:
    first = next(iter(forward.output_vars()), None)
    return first is not None and isinstance(first.type, TensorType) and not first.type.shape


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
        self.graph = graph
        self.is_forward = not graph.plans
        if self.is_forward:
            graph.name_axes(plan)
        self.runners: list[SegmentRunner] = []
        self.warming_steps: list[Step] = []
        self.record = PlanRecord(plan.name, [], [s for s in plan.steps if isinstance(s, Node)])
        graph.plans[plan.name] = self.record
        self.steps: list[tuple[Step, list[int]]] = []
        self.watched_steps: list[tuple[Step, list[int]]] = []
        for planned, freed in zip(plan.steps, _last_uses(plan), strict=True):
            step: Step
            if isinstance(planned, Segment):
                compiler = SegmentCompiler(planned, graph.options, observer, graph)
                self.record.segments.append(compiler.record)
                runner = runner_type(planned)(compiler, plan.settings, plan.parameters)
                step = range_checked(planned, wrap(runner), runner.run_in_aten)
                self.runners.append(runner)
                self.warming_steps.append(
                    range_checked(planned, runner.run_for_warm_up, runner.run_in_aten)
                )
                watched: Step = functools.partial(_run_watched, runner, step)
            else:
                step = watched = aten.step_for(planned, plan.symbols)
                self.warming_steps.append(step)
            self.steps.append((step, freed))
            self.watched_steps.append((watched, freed))
        # The inputs have the first slots.
        self.other_slots: list[Any] = [None] * (plan.slot_count - len(plan.graph.inputs))
        for var, value in plan.constants.items():
            self.other_slots[var.index - len(plan.graph.inputs)] = value
        self.read_outputs = aten.reader(list(plan.graph.outputs), plan.symbols)
        self.alignment = max((targets.named(s.target).alignment for s in plan.segments), default=0)
        given = [var for var in plan.parameters if var.index < len(plan.graph.inputs)]
        on_host = [var.index for var in given if var.tensor.device == targets.HOST]
        self.parameters = on_host if self.alignment else []
        self.probe_address = 0

    def precede(self, backward: "Program") -> None:
        """Let XLA compile the backward pass beside the forward, if this ends in a loss.

        Other results often require gradients only because the caller left out ``no_grad``.
        """
        # On a mesh, how the inputs are split is known only when they arrive.
        if self.runners and _returns_loss(self.plan) and not self.graph.options.mesh:
            self.runners[0].followers = [
                runner
                for runner in backward.runners
                if len(runner.segment.nodes) >= _NODES_WORTH_PREFETCHING
            ]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        slots = arguments + self.other_slots
        # Emptying the caller's list lets each saved activation go after its last use.
        arguments.clear()
        if not self.record.calls and self.is_forward and self.graph.follows_tracing:
            # Dynamo builds its guards after the backend has returned, and then makes this call.
            self.graph.seconds = time.time() - self.graph.started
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
        if probe := warming.probe.get():
            return self._run_for_warm_up(slots, probe)
        if events.profiler:
            return events.profiler(self, slots)
        for step, freed in self.watched_steps if profiler_is_on() else self.steps:
            step(slots)
            for index in freed:
                slots[index] = None
        return self.read_outputs(slots)

    def _run_for_warm_up(self, slots: Slots, probe: warming.Probe) -> list[Any]:
        of_inputs = set(self.graph.axes.values())
        wanted = {
            info.var.index: name
            for name, info in self.plan.symbols.items()
            if not info.unbacked or name in of_inputs
        }
        values: dict[str, Any] = {}
        for step, (_, freed) in zip(self.warming_steps, self.steps, strict=True):
            step(slots)
            values |= {wanted[index]: slots[index] for index in freed if index in wanted}
            for index in freed:
                slots[index] = None
        values = {name: values.get(name, slots[index]) for index, name in wanted.items()}
        probe.visits.append(warming.Visit(self.graph, self.record, values, self._is_ready))
        return self.read_outputs(slots)

    def _is_ready(self, values: dict[str, int]) -> bool:
        return all(runner.is_ready(values) for runner in self.runners)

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
