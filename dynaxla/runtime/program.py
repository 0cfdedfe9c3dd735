"""Run a Plan, step by step."""

import itertools
import time
from typing import Any

from dynaxla import targets
from dynaxla.compat.forward_ad import has_tangents
from dynaxla.compat.observers import profiler_is_on
from dynaxla.compiler.records import GraphRecord, PlanRecord
from dynaxla.compiler.service import Observer, SegmentCompiler
from dynaxla.ir.plan import Node, Plan, Segment, TensorType
from dynaxla.runtime import aten, hooks
from dynaxla.runtime.hooks import Hook, Stage, Subject
from dynaxla.runtime.resident.runner import ResidentRunner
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


def _returns_loss(forward: Plan) -> bool:
    first = next(iter(forward.output_vars()), None)
    return first is not None and isinstance(first.type, TensorType) and not first.type.shape


class Program:
    """The callable that AOTAutograd gets for a graph."""

    def __init__(
        self, plan: Plan, graph: GraphRecord, observer: Observer, hook: Hook | None = None
    ) -> None:
        """`hook` applies to all its calls."""
        self.plan = plan
        self.graph = graph
        self.is_forward = not graph.plans
        if self.is_forward:
            graph.name_axes(plan)
        self.record = PlanRecord(plan.name, [], [s for s in plan.steps if isinstance(s, Node)])
        graph.plans[plan.name] = self.record
        self.subject = Subject(plan, self.record, graph)
        self.runners: list[SegmentRunner] = []
        stages = []
        for planned, freed in zip(plan.steps, _last_uses(plan), strict=True):
            if isinstance(planned, Segment):
                compiler = SegmentCompiler(planned, graph.options, observer, graph)
                self.record.segments.append(compiler.record)
                is_training = self.is_forward and not plan.is_inference
                kind = (
                    ResidentRunner if targets.named(planned.target).is_resident else SegmentRunner
                )
                runner = kind(
                    compiler, plan.settings, plan.parameters, is_training, not graph.trigger
                )
                self.runners.append(runner)
                stages.append(Stage(runner.run, freed, runner))
            else:
                stages.append(Stage(aten.step_for(planned, plan.symbols), freed, planned))
        self.stages = hook(self.subject, stages) if hook else stages
        # The inputs have the first slots.
        self.other_slots: list[Any] = [None] * (plan.slot_count - len(plan.graph.inputs))
        for var, value in plan.constants.items():
            self.other_slots[var.index - len(plan.graph.inputs)] = value
        self.read_outputs = aten.reader(list(plan.graph.outputs), plan.symbols)

    def precede(self, backward: "Program") -> None:
        """Let XLA compile the backward pass beside the forward, if this ends in a loss.

        Other results often require gradients only because the caller left out ``no_grad``.
        """
        # On a mesh, how the inputs are split is known only when they arrive.
        is_on_mesh = any(runner.target.mesh for runner in self.runners)
        if is_on_mesh:
            self._split_gradients_alike(backward)
        elif self.runners and _returns_loss(self.plan):
            self.runners[0].followers = [
                runner
                for runner in backward.runners
                if len(runner.segment.nodes) >= _NODES_WORTH_PREFETCHING
            ]

    def _split_gradients_alike(self, backward: "Program") -> None:
        """A backward graph returns one gradient, or None, for each input of its forward graph."""
        pairs = list(zip(self.plan.graph.inputs, backward.plan.graph.outputs, strict=False))
        forwards, backwards = (
            [runner for runner in program.runners if isinstance(runner, ResidentRunner)]
            for program in (self, backward)
        )
        for forward, runner in itertools.product(forwards, backwards):
            runner.split_like(forward, pairs)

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
        for run, freed, _ in self._hooked() if hooks.active or profiler_is_on() else self.stages:
            run(slots)
            for index in freed:
                slots[index] = None
        return self.read_outputs(slots)

    def _hooked(self) -> list[Stage]:
        stages = self.stages
        for hook in [*reversed(hooks.active), *[hooks.labelled] * profiler_is_on()]:
            stages = hook(self.subject, stages)
        return stages
