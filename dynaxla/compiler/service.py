"""Choose the executable that serves a call of a segment, and keep what the calls have taught."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from dynaxla import locks, targets
from dynaxla.compiler import background
from dynaxla.compiler.buckets import Ladder
from dynaxla.compiler.build import ExecutableBuilder
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.once import BuiltOnce
from dynaxla.compiler.records import ExecutableRecord, GraphRecord, SegmentRecord, Variant
from dynaxla.errors import CompilationError
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.lowering.segment import StaysExact
from dynaxla.options import Options
from dynaxla.passes.padding import with_exact
from dynaxla.settings import Settings

Values = Mapping[str, int]

# A warm-up may try only a sample of the sizes. Later calls tolerate this much more padding, so that
# the sizes in between compile nothing.
_LEEWAY_AFTER_WARM_UP = 1.5


class Request(NamedTuple):
    """What a call asks for."""

    values: Values
    threads: int
    settings: Settings
    slowdown: float = 0.0
    """If set, it waits for an executable that is at most this much slower than the work needs."""


class Offer(NamedTuple):
    executable: Executable | None
    """None if ATen must stand in."""
    charge: Callable[[], bool] | None = None
    """For a larger bucket than these sizes deserve. It notes what one more call wastes, and says
    whether the offer still stands."""


class Observer(Protocol):
    def built(self, segment: SegmentRecord, new: ExecutableRecord, values: Values) -> None: ...

    def failed(
        self, error: CompilationError, segment: Segment, values: Values, sizing: Sizing
    ) -> None: ...


class SegmentCompiler:
    def __init__(
        self,
        segment: Segment,
        options: Options,
        observer: Observer,
        graph: GraphRecord | None = None,
    ) -> None:
        """Without a `graph` that it belongs to, every call waits for its own executable."""
        # With `verify`, a call that ATen served would be compared with itself. The processes of a
        # mesh must all run the same executable.
        target = targets.named(segment.target)
        self._is_strict = graph is None or options.strict or options.verify or bool(target.mesh)
        # On a resident device, ATen would have XLA compile op after op.
        self._blocks = options.compile == "blocking" or target.is_resident
        self._wasted: dict[Variant, float] = {}
        """The estimated seconds that each tight variant would have saved so far."""
        self._builds = 0
        self._failed: set[Variant] = set()
        self._missed: set[Variant] = set()
        """Queued variants that a call has needed. Only their failures are raised."""
        self._failure: background.Failure | None = None
        self.record = SegmentRecord(segment)
        self.options = options
        self._observer = observer
        self._ladder = Ladder(segment, options, graph.axes if graph else None)
        self._builder = ExecutableBuilder(segment, options)
        self._executables = BuiltOnce[Variant]()
        self._ladder_lock = locks.new()

    @property
    def segment(self) -> Segment:
        """The plan's segment, or a copy with the symbols that have proved to need exact sizes."""
        return self.record.segment

    def offer(self, request: Request) -> Offer:
        """What is to serve a call now. Whether this waits for XLA depends on the options."""
        # Raise a background failure at any size. Otherwise a program whose sizes never repeat would
        # stay in ATen unnoticed.
        if failure := self._failure:
            self._failure = None
            raise failure.take()
        tight = self._choose(request)
        # A variant that has failed is compiled again in the call that needs it, to raise there.
        if self._is_timeless(request) or tight in self._failed:
            return Offer(self.obtain(tight, request))
        builds, loaded = self._builds, self._executables.loaded()
        if tight in loaded:
            return Offer(loaded[tight])
        values, blocks = self._sizes(request.values), self._blocks
        if not (larger := self._cheapest(request, loaded)):
            larger = self._roomy(request, tight)
            if not blocks and larger not in self._failed:
                self._miss(larger, request)
                return Offer(None)
            loaded[larger] = self.obtain(larger, request)
            self._builds += 1
            builds, tight = self._builds, self._choose(request)
            if tight.sizing == loaded[larger].record.variant.sizing:  # type: ignore[union-attr]
                return Offer(loaded[larger])
        ladder, wasted = self._ladder, self._wasted
        is_usable = blocks or ladder.beats_aten(values, larger.sizing)
        is_paid = wasted.get(tight, 0) >= ladder.price
        if is_paid or not is_usable or not ladder.is_as_stated(values, larger.sizing):
            self._miss(tight, request)
        waste = ladder.seconds_on(values, larger.sizing) - ladder.seconds_on(values, tight.sizing)

        def charge() -> bool:
            wasted[tight] = wasted.get(tight, 0) + waste
            return wasted[tight] < ladder.price and builds == self._builds

        return Offer(loaded[larger], charge) if is_usable else Offer(None)

    def prefetch(self, request: Request) -> None:
        """Start on what a call will probably need. If that fails, the call will find out."""
        variant, loaded = self._choose(request), self._executables.loaded()
        if not self._is_timeless(request):
            if self._cheapest(request, loaded):
                return
            variant = self._roomy(request, variant)
        if variant not in self._failed and variant not in loaded:
            self._enqueue(variant, request)

    def _is_timeless(self, request: Request) -> bool:
        """Whether the executable that serves it must not depend on what is ready by then."""
        return self._is_strict or bool(request.slowdown) or request.settings.deterministic

    def _miss(self, variant: Variant, request: Request) -> None:
        self._missed.add(variant)
        self._enqueue(variant, request)

    def _cheapest(self, request: Request, variants: Iterable[Variant]) -> Variant | None:
        values, threads, settings, _ = request
        best = self._ladder.cheapest(self._sizes(values), _sizings(variants, threads, settings))
        return Variant(best, threads, settings) if best else None

    def _roomy(self, request: Request, tight: Variant) -> Variant:
        """What to compile for a call that nothing loaded can serve."""
        with self._ladder_lock:
            if coming := self._cheapest(request, [*self._executables.keys(), *self.record.queued]):
                return coming
            sizing = self._ladder.roomy(self._sizes(request.values), tight.sizing)
        return tight._replace(sizing=self._builder.target.fit(self.segment, sizing, tight.settings))

    def lacks(self, request: Request, planned: Collection[Variant]) -> Variant | None:
        """What a call would have to compile, if the `planned` variants were there already."""
        variant = self._choose(request, planned)
        return None if variant in planned or variant in self._executables.loaded() else variant

    def observe(self, values: Values) -> None:
        """Learn from sizes that were served in another way."""
        with self._ladder_lock:
            self._ladder.observe(self._sizes(values))

    def for_part(self, part: Segment) -> "SegmentCompiler":
        """A compiler that waits, for some of the segment's ops."""
        return SegmentCompiler(part, self.options, self._observer)

    def _sizes(self, values: Values) -> Values:
        return {name: values[name] for name in self.segment.sizing}

    def variant_for(self, request: Request) -> Variant:
        """The variant that would serve `request`. It is lowered, but not compiled."""
        while True:
            variant = self._choose(request)
            try:
                self._builder.target.lower(self.segment, variant.sizing, variant.settings)
            except StaysExact as needed:
                with self._ladder_lock:
                    self.record.segment = self._ladder.segment = with_exact(self.segment, needed)
            else:
                return variant

    def _choose(self, request: Request, planned: Collection[Variant] = ()) -> Variant:
        """Queued variants count as compiled, so that the choice does not depend on timing."""
        values, threads, settings, slowdown = request
        with self._ladder_lock:
            if slowdown:
                self._ladder.slowdown = _LEEWAY_AFTER_WARM_UP * slowdown
            coming = [*self._executables.keys(), *self.record.queued, *planned]
            known = _sizings(coming, threads, settings)
            # Leave out the buckets of any symbol that a rule has since needed exact.
            known = [s for s in known if self.segment.exact.keys() <= dict(s.exact).keys()]
            sizing = self._ladder.choose(self._sizes(values), known, slowdown)
        return Variant(self._builder.target.fit(self.segment, sizing, settings), threads, settings)

    def obtain(self, variant: Variant, request: Request) -> Executable:
        while True:
            try:
                build = functools.partial(self._build, variant, request.values)
                return self._executables.get(variant, build)
            except StaysExact as needed:
                with self._ladder_lock:
                    self.record.segment = self._ladder.segment = with_exact(self.segment, needed)
            variant = self._choose(request)

    def _enqueue(self, variant: Variant, request: Request) -> None:
        def work() -> None:
            try:
                self.obtain(variant, request)
            except BaseException as error:
                self._failed.add(variant)
                if variant in self._missed and not self._failure:
                    self._failure = background.Failure(error)

        def ended() -> None:
            with self._ladder_lock:
                self.record.queued.discard(variant)
                self._missed.discard(variant)
                self._wasted.pop(variant, None)
                self._builds += 1

        with self._ladder_lock:
            if variant in self.record.queued:
                return
            self.record.queued.add(variant)
        try:
            background.submit(work, ended)
        except BaseException:
            ended()
            raise

    def _build(self, variant: Variant, values: Values) -> Executable:
        try:
            executable = self._builder.build(variant)
        except CompilationError as error:
            self._observer.failed(error, self.segment, values, variant.sizing)
            raise
        assert executable.record
        self._observer.built(self.record, executable.record, values)
        return executable


def _sizings(variants: Iterable[Variant], threads: int, settings: Settings) -> list[Sizing]:
    return [v.sizing for v in variants if (v.threads, v.settings) == (threads, settings)]
