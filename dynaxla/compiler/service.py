"""Choose the executable that serves a call of a segment, and keep what the calls have taught."""

import functools
import threading
from collections.abc import Mapping
from typing import Protocol

from dynaxla.compiler.buckets import Ladder
from dynaxla.compiler.build import ExecutableBuilder
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.once import BuiltOnce
from dynaxla.compiler.records import ExecutableRecord, SegmentRecord, Variant
from dynaxla.errors import CompilationError
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.lowering.segment import StaysExact
from dynaxla.options import Options
from dynaxla.passes.padding import with_exact
from dynaxla.settings import Settings

Values = Mapping[str, int]


class Observer(Protocol):
    def built(self, segment: SegmentRecord, new: ExecutableRecord, values: Values) -> None: ...

    def failed(
        self, error: CompilationError, segment: Segment, values: Values, sizing: Sizing
    ) -> None: ...


class SegmentCompiler:
    def __init__(self, segment: Segment, options: Options, observer: Observer) -> None:
        self.record = SegmentRecord(segment)
        self.options = options
        self._observer = observer
        self._ladder = Ladder(segment, options)
        self._builder = ExecutableBuilder(segment, options)
        self._executables = BuiltOnce[Variant]()
        self._ladder_lock = threading.Lock()

    @property
    def segment(self) -> Segment:
        """The plan's segment, or a copy with the symbols that have proved to need exact sizes."""
        return self.record.segment

    def executable_for(self, values: Values, threads: int, settings: Settings) -> Executable:
        while True:
            existing = self._executables.keys()
            sizings = [v.sizing for v in existing if (v.threads, v.settings) == (threads, settings)]
            with self._ladder_lock:
                sizing = self._ladder.choose({n: values[n] for n in self.segment.sizing}, sizings)
            sizing = self._builder.target.fit(self.segment, sizing, settings)
            variant = Variant(sizing, threads, settings)
            try:
                return self._executables.get(
                    variant, functools.partial(self._build, variant, values)
                )
            except StaysExact as needed:
                with self._ladder_lock:
                    self.record.segment = self._ladder.segment = with_exact(self.segment, needed)

    def _build(self, variant: Variant, values: Values) -> Executable:
        try:
            executable = self._builder.build(variant)
        except CompilationError as error:
            self._observer.failed(error, self.segment, values, variant.sizing)
            raise
        self._observer.built(self.record, executable.record, values)
        return executable
