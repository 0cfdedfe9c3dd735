"""A report's compilations in order, and its totals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dynaxla.diagnostics import text
from dynaxla.diagnostics.report import Executable, Graph, Report


@dataclass
class Compilation:
    at: float
    """Seconds since the program started."""
    seconds: float
    guard_set: str
    name: str
    level: str
    """graph: Dynamo traced, and XLA made the first executables. executable: XLA made another."""
    trigger: str
    """Empty for a function's first compilation."""
    remedy: str
    is_warm_up: bool

    @property
    def is_recompilation(self) -> bool:
        """What `dynaxla.warmup` compiles was asked for."""
        return bool(self.trigger) and not self.is_warm_up


def _elapsed(works: Iterable[Graph | Executable]) -> float:
    """While at least one of them was in progress: XLA also compiles beside the caller."""
    total, reached = 0.0, -math.inf
    for start, end in sorted((work.started, work.started + work.seconds) for work in works):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def recompiling_seconds(report: Report) -> float:
    works: list[Graph | Executable] = []
    for graph in report.graphs:
        is_repeat = bool(graph.trigger) and not graph.is_warm_up
        works += [graph] * is_repeat
        works += [e for e in graph.executables if not e.is_warm_up and (is_repeat or e.cause)]
    return _elapsed(works)


def compilations(report: Report) -> list[Compilation]:
    found = []
    # Of a series of advice on one function's buckets, the last has seen the largest sizes.
    advice = [(e, (g.file, g.function)) for g in report.graphs for e in g.executables]
    advice.sort(key=lambda pair: pair[0].started)
    last_advice = {function: e.remedy for e, function in advice if "'buckets'" in e.remedy}
    for graph in report.graphs:
        cost = _elapsed([graph, *(e for e in graph.executables if not e.cause)])
        at = graph.started - report.started
        found.append(
            Compilation(
                at,
                cost,
                graph.id,
                graph.function,
                "graph",
                graph.trigger,
                graph.remedy,
                graph.is_warm_up,
            )
        )
        for segment in graph.segments:
            for e in (executable for executable in segment.executables if executable.cause):
                on_buckets = "'buckets'" in e.remedy
                remedy = last_advice[graph.file, graph.function] if on_buckets else e.remedy
                at, name = e.started - report.started, segment.name
                found.append(
                    Compilation(
                        at, e.seconds, graph.id, name, "executable", e.cause, remedy, e.is_warm_up
                    )
                )
    return sorted(found, key=lambda compilation: compilation.at)


def totals(report: Report) -> dict[str, Any]:
    executables = [executable for graph in report.graphs for executable in graph.executables]
    fallbacks: dict[str, int] = {}
    delegated: dict[str, int] = {}
    for fallback in (fallback for graph in report.graphs for fallback in graph.fallbacks):
        calls = delegated if fallback.delegated else fallbacks
        calls[fallback.op] = calls.get(fallback.op, 0) + fallback.calls
    timeline = compilations(report)
    segments = [segment for graph in report.graphs for segment in graph.segments]
    spent = _elapsed([*report.graphs, *executables]) + report.other_seconds
    return {
        "exit_status": report.exit_status,
        "complete": report.complete,
        "graphs": len(report.graphs),
        "graph_breaks": len(report.breaks),
        "xla_compiles": sum(executable.origin == "compiled" for executable in executables),
        "disk_hits": sum(executable.origin == "disk" for executable in executables),
        "executions": sum(executable.runs for executable in executables),
        "recompiles": sum(compilation.is_recompilation for compilation in timeline),
        "compile_seconds": min(spent, report.seconds or math.inf),
        "served_in_aten": sum(segment.served_in_aten for segment in segments),
        "served_by_larger_bucket": sum(segment.served_by_larger_bucket for segment in segments),
        "fallback_ops": fallbacks,
        "delegated_ops": delegated,
        "eager_modules": [vars(module) for module in report.eager_modules],
        "to_paste": report.to_paste,
        "note": text.why_xla_never_ran(report.graphs, report.failure),
    }
