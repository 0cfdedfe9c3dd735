"""Record a whole run. This imports torch only once the program has compiled something."""

import contextlib
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from dynaxla import events, locks
from dynaxla.diagnostics import report
from dynaxla.diagnostics.sampler import Sampler
from dynaxla.files import write_atomically

if TYPE_CHECKING:
    from dynaxla.compiler.records import GraphRecord

_MAX_GRAPHS = 5000
_SHARE_OF_TIME_SAVING = 0.05


class Recorder:
    """A listener that saves as it goes, because a process that crashes cannot save at its end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = os.getpid()
        self.lock = locks.new()
        self.guards: dict[GraphRecord, list[report.Guard]] = {}
        self.next_save = 0.0
        self.sampler = Sampler()

    def __call__(self, graph: "GraphRecord") -> None:
        if os.getpid() != self.pid:
            return
        from dynaxla.diagnostics import describe

        with self.lock:
            if graph not in self.guards:
                self.guards[graph] = []
                if len(self.guards) > _MAX_GRAPHS:
                    del self.guards[next(iter(self.guards))]
            elif not self.guards[graph]:
                # Read the guards now, while the graph runs: a reset of Dynamo would delete them.
                self.guards[graph] = describe.guards_of(graph)
        if time.monotonic() >= self.next_save:
            self.save(complete=False)

    def save(self, complete: bool) -> None:
        if os.getpid() != self.pid:
            return
        if complete:
            self.sampler.stop()
        start = time.monotonic()
        with self.lock, contextlib.suppress(OSError):
            write_atomically(self.path, report.dumps(self._report(complete)))
        self.next_save = start + (time.monotonic() - start) / _SHARE_OF_TIME_SAVING

    def _report(self, complete: bool) -> report.Report:
        if "dynaxla.backend" not in sys.modules:
            return report.Report(complete, graphs=[], breaks=[])
        from dynaxla.compat import dynamo
        from dynaxla.diagnostics import describe

        graphs, seen = [], Counter[str]()
        for record, guards in self.guards.items():
            is_current = complete and not guards and record.calls
            graph = describe.graph(record, describe.guards_of(record) if is_current else guards)
            # Dynamo numbers from zero again after a reset.
            repeats = seen[graph.id]
            seen[graph.id] += 1
            graph.id += f"+{repeats}" if repeats else ""
            graphs.append(graph)
        breaks = [found for record in self.guards for found in record.breaks] + dynamo.all_breaks()
        failure = "" if graphs else events.last_failure
        other = max(dynamo.seconds_in_all() - sum(graph.seconds for graph in graphs), 0.0)
        found = report.Report(complete, graphs, describe.breaks(breaks), failure)
        found.other_seconds, found.eager_modules = other, self.sampler.heavy_modules()
        found.to_paste = describe.to_paste(list(self.guards))
        return found
