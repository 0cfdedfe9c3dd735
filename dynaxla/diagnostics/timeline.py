"""A report's compilations in order, and its totals."""

from dataclasses import dataclass
from typing import Any

from dynaxla.diagnostics import text
from dynaxla.diagnostics.report import Report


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


def compilations(report: Report) -> list[Compilation]:
    found = []
    for graph in report.graphs:
        cost = graph.seconds + sum(e.seconds for e in graph.executables if not e.cause)
        at = graph.started - report.started
        found.append(
            Compilation(at, cost, graph.id, graph.function, "graph", graph.trigger, graph.remedy)
        )
        for segment in graph.segments:
            # Of a series of advice on buckets, the last has seen the largest size.
            further = [executable for executable in segment.executables if executable.cause]
            buckets = [e.remedy for e in further if "'buckets'" in e.remedy]
            for e in further:
                remedy = buckets[-1] if e.remedy in buckets else e.remedy
                at, name = e.started - report.started, segment.name
                found.append(
                    Compilation(at, e.seconds, graph.id, name, "executable", e.cause, remedy)
                )
    return sorted(found, key=lambda compilation: compilation.at)


def totals(report: Report) -> dict[str, Any]:
    executables = [executable for graph in report.graphs for executable in graph.executables]
    fallbacks: dict[str, int] = {}
    for fallback in (fallback for graph in report.graphs for fallback in graph.fallbacks):
        fallbacks[fallback.op] = fallbacks.get(fallback.op, 0) + fallback.calls
    timeline = compilations(report)
    return {
        "exit_status": report.exit_status,
        "complete": report.complete,
        "graphs": len(report.graphs),
        "graph_breaks": len(report.breaks),
        "xla_compiles": sum(executable.origin == "compiled" for executable in executables),
        "disk_hits": sum(executable.origin == "disk" for executable in executables),
        "executions": sum(executable.runs for executable in executables),
        "recompiles": sum(bool(compilation.trigger) for compilation in timeline),
        "compile_seconds": sum(compilation.seconds for compilation in timeline),
        "fallback_ops": fallbacks,
        "note": text.why_xla_never_ran(report.graphs, report.failure),
    }
