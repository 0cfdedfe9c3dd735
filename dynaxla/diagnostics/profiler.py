"""Time each step of the programs that run, and each op within their segments."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dynaxla import events, locks, targets
from dynaxla.compat import xla_profiler
from dynaxla.compat.xla_profiler import Span
from dynaxla.compiler import executables
from dynaxla.compiler.records import ExecutableRecord, SegmentRecord
from dynaxla.diagnostics.attribution import COPY, Attribution
from dynaxla.diagnostics.timings import Profile, Timing
from dynaxla.errors import DynaxlaError
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Place, Segment
from dynaxla.runtime import aten, hooks, replay
from dynaxla.runtime.aten import Slots, Step
from dynaxla.runtime.hooks import Stage, Subject

# Reading XLA's events takes longer than a small run does, so after this many runs of a segment
# they are only clocked, and divided as the last recorded run was.
_RECORDED_RUNS = 32
# About 40 MB of JSON, which a trace viewer still opens.
_MAX_TRACE_EVENTS = 200_000

clock = time.perf_counter
_only_one = locks.new()


@torch.no_grad()
def _eager_seconds(segment: Segment, slots: Slots) -> dict[int, float]:
    """Run each node in ATen on the real operands: twice, because a first run sets things up."""
    device, seconds = torch.get_device_module(segment.device), list[float]()

    def timed(node: Node) -> Step:
        step = aten.step_for(node, segment.symbols)

        def once(own: Slots) -> float:
            start = clock()
            step(own)
            device.synchronize(segment.device)
            return clock() - start

        return lambda own: seconds.append(min(once(own), once(own)))

    # An op with a user's rule need not have a kernel. What follows it has no figure.
    with contextlib.suppress(RuntimeError):
        replay.in_aten(segment, timed)(list(slots))
    return dict(enumerate(seconds))


def _useful_share(segment: Segment, record: ExecutableRecord, slots: Slots) -> float:
    """How much of the executable's work is not on padding, by the target's cost model."""
    true = {name: slots[info.var.index] for name, info in segment.symbols.items()}
    cost, rates = segment.cost, targets.named(segment.target).cost_model
    skipped = sizes.substitute(cost.true_flops, true)

    def estimate(values: dict[str, int]) -> float:
        return (
            (sizes.substitute(cost.flops, values) + skipped) / rates.flops
            + sizes.substitute(cost.weight_bytes, values) / rates.weight_bytes
            + sizes.substitute(cost.activation_bytes, values) / rates.activation_bytes
        )

    padded = estimate(true | dict(record.variant.sizing.capacities))
    return min(estimate(true) / padded, 1.0) if padded else 1.0


@dataclass
class _Executable:
    """What is known of one executable."""

    attribution: Attribution
    eager: dict[int, float]
    """By node, for a run without padding."""
    shares: dict[int, float] = field(default_factory=dict)
    """Of a run's time, by node."""


class Profiler:
    """While it is active, it times every step of every program."""

    def __init__(self) -> None:
        self.profile = Profile()
        self._timings: dict[tuple[Any, ...], Timing] = {}
        self._known: dict[ExecutableRecord, _Executable] = {}
        self._recorded: dict[Any, int] = defaultdict(int)
        self._lock = locks.reentrant()
        """Steps take turns, because XLA's events do not say for which thread they ran."""
        self._origin = clock()
        self._idle_since: float | None = None

    @contextlib.contextmanager
    def active(self, from_now: bool) -> Iterator[None]:
        """Unless `from_now`, the time before the first step and after the last is left out."""
        if not _only_one.acquire(blocking=False):
            raise DynaxlaError("a profile is already being taken in this process")
        events.listeners.append(listener := self._note_compilation)
        self._idle_since = clock() if from_now else None
        try:
            with hooks.installed(self._hook):
                yield
        finally:
            if from_now:
                self._end_idling()
            events.listeners.remove(listener)
            if _only_one.locked():  # A forked child finds it open.
                _only_one.release()

    def _note_compilation(self, _graph: object) -> None:
        self.profile.compiled, self._idle_since = True, None

    def _end_idling(self) -> None:
        if self._idle_since is not None:
            self.profile.seconds_by_kind["python"] += clock() - self._idle_since
        self._idle_since = None

    def _hook(self, subject: Subject, stages: list[Stage]) -> list[Stage]:
        backward = subject.plan.name.endswith("(backward)")
        if backward and subject.record.calls == 1:
            # It may just have been planned, of which no listener is told.
            self._idle_since = None
        return [s._replace(run=functools.partial(self._time, s, backward)) for s in stages]

    def _time(self, stage: Stage, backward: bool, slots: Slots) -> None:
        with self._lock:
            self._end_idling()
            if isinstance(stage.planned, Node):
                self._node(stage.planned, stage.run, slots, backward)
            else:
                self._segment(stage.planned.compiler.record, stage.run, slots, backward)
            self._idle_since = clock()

    def _add(self, node: Node, backward: bool, seconds: float, eager: float, in_aten: bool) -> None:
        if (key := (node.op.name, node.source, backward, in_aten)) not in self._timings:
            self._timings[key] = Timing(*key)
            self.profile.timings.append(self._timings[key])
        timing = self._timings[key]
        timing.calls += 1
        timing.seconds += seconds
        timing.eager_seconds += eager

    def _trace(self, name: str, start: float, seconds: float, lane: int, **details: Any) -> None:
        if len(self.profile.trace_events) < _MAX_TRACE_EVENTS:
            times = {"ts": 1e6 * (start - self._origin), "dur": 1e6 * seconds}
            event = {"name": name, "ph": "X", "pid": 0, "tid": lane, **times, "args": details}
            self.profile.trace_events.append(event)

    def _node(self, node: Node, step: Step, slots: Slots, backward: bool) -> None:
        start = clock()
        step(slots)
        seconds = clock() - start
        if node.place in (Place.HOST, Place.VIEW):
            self.profile.seconds_by_kind["python"] += seconds
            return
        self.profile.seconds_by_kind["copies" if node.place is Place.WRITE_BACK else "aten"] += (
            seconds
        )
        self._add(node, backward, seconds, seconds, in_aten=True)
        self._trace(node.op.name, start, seconds, 0, source=node.source)

    def _segment(self, record: SegmentRecord, step: Step, slots: Slots, backward: bool) -> None:
        segment, before = record.segment, list(slots)
        runs = {each: each.runs for each in list(record.executables)}
        is_recorded = self._recorded[record] < _RECORDED_RUNS
        with contextlib.ExitStack() as stack:
            spans = stack.enter_context(xla_profiler.recording()) if is_recorded else []
            start = clock()
            step(slots)
            seconds = clock() - start
        self._recorded[record] += 1
        ran = next((e for e in list(record.executables) if e.runs > runs.get(e, 0)), None)
        self._trace(segment.name, start, seconds, 0)
        if ran is None:
            # ATen stood in for XLA.
            self.profile.seconds_by_kind["aten"] += seconds
            return
        useful = _useful_share(segment, ran, before)
        if (known := self._known.get(ran)) is None:
            loaded = executables.loaded_for(ran)
            eager = {p: s / (useful or 1) for p, s in _eager_seconds(segment, before).items()}
            attribution = Attribution(xla_profiler.optimized_text(loaded) if loaded else "")
            self._known[ran] = known = _Executable(attribution, eager)
            self._recorded[record] = 0
        if ran not in runs:
            seconds = sum(known.attribution.seconds(spans).values()) or max(
                seconds - ran.seconds, 0
            )
        self._divide(known, spans, seconds)
        self._account(segment, known, seconds, useful, backward)
        self._trace_kernels(segment, known.attribution, spans, start)

    @staticmethod
    def _divide(known: _Executable, spans: list[Span], seconds: float) -> None:
        if spans:
            spent = known.attribution.seconds(spans)
            total = max(seconds, sum(spent.values()))
            known.shares = {p: s / total for p, s in spent.items() if p != COPY and total}
        elif not known.shares and (total := sum(known.eager.values())):
            # Where XLA reports no kernels, eager's proportions are all that there is.
            known.shares = {position: each / total for position, each in known.eager.items()}

    def _account(
        self, segment: Segment, known: _Executable, seconds: float, useful: float, backward: bool
    ) -> None:
        computing, kinds = seconds * sum(known.shares.values()), self.profile.seconds_by_kind
        kinds["xla"] += computing * useful
        kinds["padding"] += computing * (1 - useful)
        kinds["copies"] += max(seconds - computing, 0)
        for position, node in enumerate(segment.nodes):
            if node.place is Place.XLA or position in known.shares:
                own, eager = known.shares.get(position, 0), known.eager.get(position, 0)
                self._add(node, backward, seconds * own, eager * useful, in_aten=False)

    def _trace_kernels(
        self, segment: Segment, attribution: Attribution, spans: list[Span], start: float
    ) -> None:
        """Kernels that overlap go on separate lanes."""
        lanes: list[float] = []
        for span in sorted(spans, key=lambda span: span.start):
            lane = next((i for i, free in enumerate(lanes) if free <= span.start), len(lanes))
            lanes[lane : lane + 1] = [span.end]
            shares = attribution.shares(span.instruction)
            nodes = [segment.nodes[p] for p in sorted(shares, key=shares.get) if p != COPY][::-1]  # type: ignore[arg-type]
            name = nodes[0].op.name if nodes else "copy"
            details = {"kernel": span.instruction, "ops": [node.describe() for node in nodes]}
            self._trace(name, start + span.start, span.end - span.start, lane + 1, **details)
