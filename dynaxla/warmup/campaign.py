"""Make the calls after which no size in a range compiles anything."""

import inspect
import math
import operator
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from dynaxla import events
from dynaxla.compat import dynamo, frame_hooks
from dynaxla.compiler import background, records
from dynaxla.compiler.records import Variant
from dynaxla.compiler.service import Request, SegmentCompiler
from dynaxla.diagnostics import recompiles, text
from dynaxla.errors import DynaxlaWarning
from dynaxla.options import executable_limit
from dynaxla.warmup import WarmUp, grid
from dynaxla.warmup.forecast import Forecast
from dynaxla.warmup.grid import Point
from dynaxla.warmup.probe import Mode, Needs, Probe, Visit
from dynaxla.warmup.progress import Progress

# Every bucket is paid for up front, and their numbers on each axis multiply.
_SLOWDOWN_ON_ONE_AXIS = 1.5
_SLOWDOWN_ON_SEVERAL = 2.0
_SPOT_CHECKS = 2
_MOST_CALLS = 2048
# Beyond Dynamo's recompile limit: sizes 0 and 1 double the graphs with each axis.
_GRAPHS_PER_FUNCTION = 64


def _span(name: str, given: Any) -> range:
    try:
        lowest, highest = map(operator.index, given)
    except (TypeError, ValueError):
        raise ValueError(
            f"the range of {name} must be two integers, (lowest, highest), not {given!r}"
        ) from None
    if not 0 <= lowest <= highest:
        raise ValueError(f"the range of {name} must have 0 <= lowest <= highest, not {given!r}")
    return range(lowest, highest + 1)


def _check_signature(call: Callable[..., Any], ranges: Mapping[str, Any]) -> None:
    if not callable(call):
        raise TypeError(f"warmup needs a function that makes one call, not {call!r}")
    try:
        inspect.signature(call).bind(**ranges)
    except TypeError as mismatch:
        raise TypeError(f"warmup cannot pass its ranges to the function: {mismatch}") from None
    except ValueError:
        pass  # A builtin without a signature.


class _Campaign:
    def __init__(self, call: Callable[..., Any], spans: dict[str, range]) -> None:
        self.call, self.names, self.spans = call, list(spans), list(spans.values())
        self.progress, self.needs = Progress(), Needs(dict)
        several = sum(len(span) > 1 for span in self.spans) > 1
        self.slowdown = _SLOWDOWN_ON_SEVERAL if several else _SLOWDOWN_ON_ONE_AXIS
        self.calls = 0
        self.graphs: set[records.GraphRecord] = set()

    def _call(self, point: Point, mode: Mode = "plan") -> list[Visit]:
        sizes = dict(zip(self.names, point, strict=True))
        described = ", ".join(f"{name}={size}" for name, size in sizes.items())
        self.calls += 1
        try:
            with (probe := Probe(mode, self.slowdown, self.needs)).active():
                self.call(**sizes)
        except Exception as error:
            error.add_note(f"dynaxla.warmup made this call with {described or 'no sizes'}.")
            raise
        self.graphs.update(visit.graph for visit in probe.visits)
        return probe.visits

    def trace(self) -> None:
        """Most graphs on the way to dynamic shapes never run again, so XLA is spared these."""
        for point in self.progress.each("tracing", grid.to_trace(self.spans)):
            self._call(point, "trace")

    def plan_predicted(self) -> bool:
        """Make each call for which something may be missing. False if a prediction proved wrong."""
        forecast, families = Forecast(), dict[Hashable, list[Point]]()

        def is_regular(point: Point, expected: Hashable | None = None) -> bool:
            family, agrees = forecast.learn(point, self._call(point))
            return agrees and expected in (None, family)

        for point in self.progress.each("planning", grid.to_predict(self.spans)):
            family = forecast.family_ready_for(point)
            if family is not None:
                families.setdefault(family, []).append(point)
            elif not is_regular(point):
                return False
        # Try a few predictions: the function may be nonlinear in a size, as when it rounds one up.
        choose = random.Random(0).choices
        return all(
            is_regular(point, family)
            for family, points in families.items()
            for point in dict.fromkeys([points[-1], *choose(points, k=_SPOT_CHECKS)])
        )

    def plan_by_calling(self) -> None:
        points = grid.sample(self.spans, _MOST_CALLS)
        for point in self.progress.each("planning", points):
            self._call(point)
        if len(points) < math.prod(map(len, self.spans)):
            _warn(
                f"dynaxla.warmup could not predict the sizes inside a call, and tried "
                f"{len(points)} combinations. Another may still compile."
            )

    def plan(self) -> None:
        # Dynamo tries its newest graph first, so a new one may take over calls made before it.
        predicts, known = True, -1
        while known < len(self.graphs):
            known = len(self.graphs)
            if not predicts:
                self.plan_by_calling()
            elif not self.plan_predicted() and known == len(self.graphs):
                predicts, known = False, -1

    def compile(self) -> bool:
        """False if a rule has turned out to need exact sizes, so that the plan does not hold."""
        needs = [(compiler, *need) for compiler, own in self.needs.items() for need in own.items()]
        self.needs.clear()
        self.progress.say(f"needs {text.counted(len(needs), 'executable')}")
        if len(needs) > executable_limit():
            _warn(
                f"dynaxla.warmup needs {len(needs)} executables, but only {executable_limit()} "
                "stay loaded. Raise DYNAXLA_MAX_EXECUTABLES, or narrow the ranges."
            )
        segments = {compiler: compiler.segment for compiler, _, _ in needs}
        for compiler, variant, request in self.progress.each("compiling", needs, _label):
            compiler.obtain(variant, request)
        return all(compiler.segment is before for compiler, before in segments.items())

    def run(self) -> None:
        self.trace()
        if not self.graphs:
            _warn(f"dynaxla.warmup had nothing to do. {text.NEVER_COMPILED}")
            return
        self.plan()
        while not self.compile():
            self.plan()
        # Among precompiled graphs it tries the oldest first, so the static ones stay in use.
        for point in self.progress.each("checking", grid.to_trace(self.spans)):
            self._call(point, "run")


def _label(need: tuple[SegmentCompiler, Variant, Request]) -> str:
    segment, held = need[0].segment, recompiles.held(need[1].sizing)
    sizes = text.of_sizes((segment.symbols[name].origin, size) for name, size in held.items())
    return text.printable(f"{segment.name} ({sizes})" if sizes else segment.name)


def _warn(message: str) -> None:
    warnings.warn(message, DynaxlaWarning, stacklevel=2)


def run(call: Callable[..., Any], ranges: Mapping[str, tuple[int, int]]) -> WarmUp:
    _check_signature(call, ranges)
    spans = {name: _span(name, given) for name, given in ranges.items()}
    before, start = events.stats(), time.perf_counter()
    campaign, expecting = _Campaign(call, spans), records.are_expected.set(True)
    allowance = frame_hooks.beyond_recompile_limits(_GRAPHS_PER_FUNCTION, Counter())
    try:
        with campaign.progress.shown(), allowance:
            campaign.run()
            background.wait()
    finally:
        records.are_expected.reset(expecting)
    dynamo.fix_search_order()
    after = events.stats()
    graphs, compiles, hits = (after[n] - before[n] for n in ("graphs", "xla_compiles", "disk_hits"))
    done = WarmUp(campaign.calls, graphs, compiles, hits, time.perf_counter() - start)
    campaign.progress.say(f"done in {done.seconds:.1f} s")
    return done
