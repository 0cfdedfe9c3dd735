"""Make the calls after which no size in a range compiles anything."""

import inspect
import math
import operator
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from rich import progress
from rich.console import Console

from dynaxla import events
from dynaxla.compat import dynamo, frame_hooks
from dynaxla.compiler import background, records
from dynaxla.diagnostics import text
from dynaxla.errors import DynaxlaWarning
from dynaxla.options import executable_limit
from dynaxla.warmup import WarmUp, grid
from dynaxla.warmup.forecast import Forecast
from dynaxla.warmup.grid import Point
from dynaxla.warmup.probe import Probe, Visit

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
    def __init__(
        self, call: Callable[..., Any], spans: dict[str, range], bar: progress.Progress
    ) -> None:
        self.call, self.names, self.spans, self.bar = call, list(spans), list(spans.values()), bar
        several = sum(len(span) > 1 for span in self.spans) > 1
        self.slowdown = _SLOWDOWN_ON_SEVERAL if several else _SLOWDOWN_ON_ONE_AXIS
        self.task = bar.add_task("", sizes="")
        self.calls = 0
        self.graphs: set[records.GraphRecord] = set()

    def _shown(self, stage: str, points: Iterable[Point]) -> Iterator[Point]:
        points = list(points)
        self.bar.update(self.task, description=stage, total=len(points), completed=0)
        for point in points:
            yield point
            self.bar.advance(self.task)
        self.bar.update(self.task, sizes="")

    def _call(self, point: Point, compiles: bool = True) -> list[Visit]:
        sizes = dict(zip(self.names, point, strict=True))
        described = ", ".join(f"{name}={size}" for name, size in sizes.items())
        self.bar.update(self.task, sizes=described)
        self.calls += 1
        try:
            with (probe := Probe(compiles, self.slowdown)).active():
                self.call(**sizes)
        except Exception as error:
            error.add_note(f"dynaxla.warmup made this call with {described or 'no sizes'}.")
            raise
        self.graphs.update(visit.graph for visit in probe.visits)
        return probe.visits

    def trace(self) -> None:
        """Most graphs on the way to dynamic shapes never run again, so XLA is spared these."""
        for point in self._shown("tracing", grid.to_trace(self.spans)):
            self._call(point, compiles=False)

    def compile_predicted(self) -> bool:
        """Make each call for which something may be missing. False if a prediction proved wrong."""
        forecast, families = Forecast(), dict[Hashable, list[Point]]()

        def is_regular(point: Point, expected: Hashable | None = None) -> bool:
            family, agrees = forecast.learn(point, self._call(point))
            return agrees and expected in (None, family)

        for point in self._shown("compiling", grid.to_predict(self.spans)):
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

    def compile_by_calling(self) -> None:
        points = grid.sample(self.spans, _MOST_CALLS)
        for point in self._shown("compiling", points):
            self._call(point)
        if len(points) < math.prod(map(len, self.spans)):
            _warn(
                f"dynaxla.warmup could not predict the sizes inside a call, and tried "
                f"{len(points)} combinations. Another may still compile."
            )

    def run(self) -> None:
        self.trace()
        if not self.graphs:
            _warn(f"dynaxla.warmup had nothing to do. {text.NEVER_COMPILED}")
            return
        # Dynamo tries its newest graph first, so a new one may take over calls made before it.
        predicts, known = True, -1
        while known < len(self.graphs):
            known = len(self.graphs)
            if not predicts:
                self.compile_by_calling()
            elif not self.compile_predicted() and known == len(self.graphs):
                predicts, known = False, -1
        # Among precompiled graphs it tries the oldest first, so the static ones stay in use.
        for point in self._shown("checking", grid.to_trace(self.spans)):
            self._call(point)


def _warn(message: str) -> None:
    warnings.warn(message, DynaxlaWarning, stacklevel=2)


def _bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("dynaxla.warmup: {task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[sizes]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )


def run(call: Callable[..., Any], ranges: Mapping[str, tuple[int, int]]) -> WarmUp:
    _check_signature(call, ranges)
    spans = {name: _span(name, given) for name, given in ranges.items()}
    before, start = events.stats(), time.perf_counter()
    with _bar() as bar, frame_hooks.beyond_recompile_limits(_GRAPHS_PER_FUNCTION, Counter()):
        campaign = _Campaign(call, spans, bar)
        campaign.run()
        background.wait()
    dynamo.fix_search_order()
    after = events.stats()
    graphs, compiles, hits = (after[n] - before[n] for n in ("graphs", "xla_compiles", "disk_hits"))
    if compiles + hits > executable_limit():
        _warn(
            f"dynaxla.warmup made {compiles + hits} executables, but only {executable_limit()} "
            "stay loaded. Raise DYNAXLA_MAX_EXECUTABLES, or narrow the ranges."
        )
    return WarmUp(campaign.calls, graphs, compiles, hits, time.perf_counter() - start)
