"""A report on one call."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from dynaxla import events
from dynaxla.compat import dynamo
from dynaxla.compiler import records
from dynaxla.compiler.build import ExecutableBuilder
from dynaxla.compiler.records import GraphRecord
from dynaxla.diagnostics import describe, report, text
from dynaxla.runtime.weights.sharing import slow_weights

_NAMES_SHOWN = 8


class Explanation:
    """What one call ran. Print it, or read its attributes."""

    def __init__(self, result: Any, ran: list[GraphRecord], breaks: list[tuple[str, str]]) -> None:
        self.result = result
        self.shared_weights: dict[str, str] = {}
        """By name, whether each is "copied" or "hashed" on every call."""
        self.graphs = [describe.graph(graph, describe.guards_of(graph)) for graph in ran]
        self.breaks = describe.breaks([*(b for graph in ran for b in graph.breaks), *breaks])
        self.segments = [segment for graph in self.graphs for segment in graph.segments]
        self.fallbacks = [fallback for graph in self.graphs for fallback in graph.fallbacks]
        self.symbols = [symbol for segment in self.segments for symbol in segment.symbols]
        self.specialized_floats = [f for graph in self.graphs for f in graph.specialized_floats]
        self._modules = [
            (ExecutableBuilder(segment.segment, graph.options), executable.variant)
            for graph in ran
            for plan in graph.plans.values()
            for segment in plan.segments
            for executable in list(segment.executables)
        ]

    @functools.cached_property
    def stablehlo(self) -> str:
        """The module of each executable, one after another."""
        return "\n".join(builder.lower(variant).text for builder, variant in self._modules)

    def __repr__(self) -> str:
        return "\n".join(map(text.printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        counts: dict[str, list[Any]] = {
            "graph": self.graphs,
            "graph break": self.breaks,
            "XLA segment": self.segments,
            "fallback": self.fallbacks,
        }
        yield ", ".join(text.counted(len(items), noun) for noun, items in counts.items())
        if note := text.why_xla_never_ran(self.graphs):
            yield note
        if note := text.of_stand_ins(self.segments):
            yield note
        yield from map(text.of_break, self.breaks)
        for treatment in sorted(set(self.shared_weights.values())):
            names = [name for name, own in self.shared_weights.items() if own == treatment]
            yield (
                f"{treatment} on every call, because an array, another process or another tensor "
                f"(as in a state_dict) shares their memory: {_listed(names)}"
            )
        for graph in self.graphs:
            yield ""
            yield from _graph_lines(graph)


def _listed(names: Sequence[str]) -> str:
    rest = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _graph_lines(graph: report.Graph) -> Iterator[str]:
    yield f"graph {graph.id}: {graph.function} ({graph.file}:{graph.line})"
    yield f"  traced in {graph.seconds:.2f} s; plan cache: {graph.plan_cache}"
    if graph.trigger:
        remedy = f"remedy: {graph.remedy}" if graph.remedy else "during a warm-up"
        yield f"  recompiled because {graph.trigger}; {remedy}"
    if floats := graph.specialized_floats:
        yield f"  specialized floats: {_listed(floats)}"
    yield from (f"  {text.of_fallback(fallback)}" for fallback in graph.fallbacks)
    for segment in graph.segments:
        yield f"  segment {segment.name}: {text.counted(segment.ops, 'op')}"
        for symbol in segment.symbols:
            exact = f"; stays exact: {symbol.exact_because}" if symbol.exact_because else ""
            sizes = ", ".join(symbol.sizes) or "not yet seen"
            yield f"    symbol {symbol.name} is {symbol.origin}: {sizes}{exact}"
        for executable in segment.executables:
            sizes = f" for {executable.sizes}" if executable.sizes else ""
            miss = f"; disk cache miss: {executable.miss}" if executable.miss else ""
            yield f"    executable{sizes}, {text.of_origin(executable)}{miss}"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call ``fn(*args, **kwargs)`` once, and report on the graphs that it ran.

    A result of ``torch.compile`` is called as it is, with its options and its guard sets;
    anything else is compiled with ``backend="dynaxla"`` first. Nothing is reset.
    """
    compiled = fn if dynamo.is_compiled(fn) else torch.compile(fn, backend="dynaxla")
    token = slow_weights.set(shared := dict[str, str]())
    try:
        found = Explanation(*observe(compiled, args, kwargs))
    finally:
        slow_weights.reset(token)
    found.shared_weights = shared
    return found


def observe(
    compiled: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[GraphRecord], list[tuple[str, str]]]:
    """The result of a call, the graphs that it ran, and the graph breaks that it met."""
    calls_before = {graph: graph.calls for graph in list(records.live)}
    breaks_before = len(dynamo.all_breaks())
    new: list[GraphRecord] = []
    events.listeners.append(listener := new.append)
    try:
        result = compiled(*args, **kwargs)
    finally:
        events.listeners.remove(listener)
    candidates = sorted({*calls_before, *new}, key=lambda graph: graph.started)
    ran = [graph for graph in candidates if graph.calls > calls_before.get(graph, 0)]
    return result, ran, dynamo.all_breaks()[breaks_before:]
