"""Compare each run of a segment with eager's kernels, and find the first op that diverges.

Rounding errors grow along a graph, so outputs that differ prove no fault. They start a closer
look: XLA hands out every intermediate value, and each op is repeated in ATen on XLA's own inputs.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from dynaxla.compiler.records import GraphRecord
from dynaxla.compiler.service import SegmentCompiler
from dynaxla.diagnostics import repro
from dynaxla.diagnostics.reporter import Reporter
from dynaxla.errors import VerificationError
from dynaxla.ir.plan import Graph, Node, TensorType, Var
from dynaxla.runtime import aten, hooks, replay
from dynaxla.runtime.aten import Slots
from dynaxla.runtime.hooks import Stage, Subject
from dynaxla.runtime.segment import SegmentRunner

log = logging.getLogger("dynaxla")

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
_COARSEST_TOLERANCE = 5e-2


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _magnitude(tensor: torch.Tensor) -> float:
    """The median size of the finite, nonzero elements: a mask's huge values do not move it."""
    sizes = _widened(tensor).abs().flatten()
    telling = sizes[sizes.isfinite() & (sizes > 0)]
    return float(telling.median()) if telling.numel() else 0.0


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def difference(got: Any, want: Any, scale: float = 0.0) -> str:
    """Empty if they agree. An element may be off in proportion to itself and to its neighbours."""
    if not isinstance(got, torch.Tensor) or not isinstance(want, torch.Tensor):
        return ""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"XLA gives {got.dtype}{list(got.shape)}, eager {want.dtype}{list(want.shape)}"
    if _is_inexact(want):
        tolerance = _TOLERANCES.get(want.dtype.to_real(), _COARSEST_TOLERANCE)
        # Denormals are as far apart as the smallest normal numbers.
        floor = tolerance * max(scale, _magnitude(want), torch.finfo(want.dtype).tiny)
        wrong = ~torch.isclose(_widened(got), _widened(want), tolerance, floor, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return ""
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(first)} "
        f"XLA gives {got[first].item()}, eager {want[first].item()}"
    )


def _is_undetermined(node: Node) -> bool:
    """Random numbers, uninitialized memory and the signs of eigenvectors need not be eager's."""
    return node.seed is not None or node.traits.uninitialized or node.traits.nonunique


def _operand_scale(node: Node, slots: Slots) -> float:
    """Terms that cancel leave an error in proportion to themselves, not to their sum."""
    if torch.Tag.pointwise in getattr(node.op.function, "tags", ()):
        return 0.0
    operands = [slots[var.index] for var in node.reads()]
    return min(filter(None, map(_magnitude, filter(_is_inexact, operands))), default=0.0)


def verifying(subject: Subject, stages: list[Stage]) -> list[Stage]:
    return hooks.for_segments(stages, lambda runner, _: _Verifier(runner, subject.graph))


class _Verifier:
    def __init__(self, runner: SegmentRunner, graph: GraphRecord) -> None:
        self.runner = runner
        self.graph = graph
        self.segment = segment = runner.segment
        # A resident device's own ops are XLA's too, so eager is asked on the host.
        self.is_resident = runner.target.is_resident
        eager = map(replay.node_on_host, segment.nodes) if self.is_resident else segment.nodes
        steps = (aten.step_for(node, segment.symbols) for node in eager)
        self.steps = list(zip(segment.nodes, steps, strict=True))
        used = {*segment.outputs, *(var for node in segment.nodes for var in node.reads())}
        self.observed = [
            var
            for node in segment.nodes
            for var in node.results
            if var in used and isinstance(var.type, TensorType)
        ]

    @functools.cached_property
    def probe(self) -> SegmentRunner:
        segment, graph = self.runner.compiler.segment, self.graph
        opened = dataclasses.replace(
            segment, name=f"{segment.name} (verify)", outputs=self.observed, donations=()
        )
        unlisted = Reporter(GraphRecord(graph.frame, graph.options))
        compiler = SegmentCompiler(opened, graph.options, unlisted)
        return type(self.runner)(compiler, self.runner.settings)

    def _for_eager(self, slots: Slots, variables: Sequence[Var]) -> Slots:
        slots = list(slots)
        for var in variables if self.is_resident else ():
            slots[var.index] = replay.on_host(slots[var.index])
        return slots

    def _probed(self, before: Slots) -> Slots:
        slots = list(before)
        for var in self.segment.inputs if self.is_resident else ():
            if isinstance(var.type, TensorType):
                slots[var.index] = slots[var.index].to(var.type.device)
        self.probe.run(slots)
        return self._for_eager(slots, [*self.segment.inputs, *self.observed])

    def __call__(self, slots: Slots) -> None:
        before = self._for_eager(slots, self.segment.inputs)
        self.runner.run(slots)
        with torch.no_grad():
            self._compare(before, self._for_eager(slots, self.segment.outputs))

    def _compare(self, before: Slots, got: Slots) -> None:
        probed = self._probed(before) if any(map(_is_undetermined, self.segment.nodes)) else None
        want = list(before)
        for node, step in self.steps:
            if probed and _is_undetermined(node):
                for var in node.results:
                    want[var.index] = probed[var.index]
                continue
            try:
                step(want)
            except Exception as error:
                self._fail(node, f"XLA gives a result, but eager raises {error!r}", before)
        found = {var: difference(got[var.index], want[var.index]) for var in self.segment.outputs}
        if not any(found.values()):
            return
        probed = probed or self._probed(before)
        self._check_each_op(before, probed)
        for node in self.segment.nodes:
            for var in node.results:
                if found.get(var) and not difference(probed[var.index], want[var.index]):
                    self._fail(node, f"{found[var]} (only when XLA fuses it with others)", before)
        log.info("%s: rounding adds up, though no op is wrong: %s", self.segment.name, found)

    def _check_each_op(self, before: Slots, probed: Slots) -> None:
        for node, step in self.steps:
            if _is_undetermined(node):
                continue
            local = list(probed)
            step(local)
            scale = _operand_scale(node, probed)
            for var in node.results:
                if found := difference(probed[var.index], local[var.index], scale):
                    self._fail(node, found, before, probed)

    def _fail(self, node: Node, found: str, before: Slots, probed: Slots | None = None) -> NoReturn:
        segment = self.segment
        error = VerificationError(f"XLA first diverges from eager in {node.describe()}\n{found}")
        values = self.runner.values(before)
        variant = self.runner.compiler.variant_for(self.runner.request(values))
        capacities = dict(variant.sizing.capacities)
        if probed is None or capacities:
            graph, slots = Graph(segment.inputs, segment.nodes, segment.outputs), before
        else:
            graph, slots = (
                Graph(list(dict.fromkeys(node.reads())), [node], list(node.results)),
                probed,
            )
        case = repro.Case(graph, values, capacities, [slots[var.index] for var in graph.inputs])
        repro.attach(error, case, self.graph.options)
        raise error
