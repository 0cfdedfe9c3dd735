"""``dynaxla guards`` and ``dynaxla recompiles``."""

from collections.abc import Iterator
from pathlib import Path

import click

from dynaxla.cli.output import Failure, heading, json_option, print_json, say, short_path, table
from dynaxla.cli.run import last_report
from dynaxla.diagnostics import guards as guard_sets
from dynaxla.diagnostics import report as reports
from dynaxla.diagnostics import text, timeline
from dynaxla.diagnostics.report import Graph, Guard

_GUARDS_SHOWN = 12

_report_argument = click.argument(
    "path", metavar="[REPORT]", required=False, type=click.Path(path_type=Path)
)


def _by_function(graphs: list[Graph]) -> list[list[Graph]]:
    functions: dict[tuple[str, str, int], list[Graph]] = {}
    for graph in graphs:
        functions.setdefault((graph.function, graph.file, graph.line), []).append(graph)
    return list(functions.values())


def _counts(graphs: list[Graph]) -> str:
    executables = sum(len(graph.executables) for graph in graphs)
    counts = (
        (len(graphs), "guard set"),
        (executables, "executable"),
        (sum(g.calls for g in graphs), "call"),
    )
    return ", ".join(text.counted(*count) for count in counts)


def _summary(functions: list[list[Graph]]) -> Iterator[str]:
    graphs = [graph for group in functions for graph in group]
    yield f"{text.counted(len(functions), 'function')}, {_counts(graphs)}"
    for group in functions:
        if len(functions) > 1:
            yield f"  {group[0].function}: {_counts(group)}"
        yield from (f"    {g.id} because of {g.trigger}" for g in group if g.trigger)


def _print_guard_set(graph: Graph, shown: list[Guard]) -> None:
    say("", f"  guard set {graph.id}: {text.counted(graph.calls, 'call')}")
    if shown:
        say(*(f"    {guard.kind:<6} {guard.text}" for guard in shown))
    if hidden := len(graph.guards) - len(shown):
        say(f"    ({hidden} more with --all)")
    rows = [
        [segment.name, executable.runs, text.of_origin(executable), executable.sizes or "static"]
        for segment in graph.segments
        for executable in segment.executables
    ]
    if rows:
        table(["executable", "hits", "origin", "sizes"], rows, indent=4)


def _print_difference(
    graphs: list[Graph], ids: tuple[str, str], everything: bool, as_json: bool
) -> None:
    by_id = {graph.id: graph for graph in graphs}
    for id_ in ids:
        if id_ not in by_id:
            raise Failure(f"no guard set {id_}; the report has {', '.join(by_id) or 'none'}")
    first, second = (by_id[id_] for id_ in ids)
    sides = [guard_sets.only_in(first, second), guard_sets.only_in(second, first)]
    telling = [[guard for guard in side if guard.kind != "boilerplate"] for side in sides]
    if not everything and any(telling):
        sides = telling
    if as_json:
        print_json([{"id": id_, "only_here": side} for id_, side in zip(ids, sides, strict=True)])
        return
    heading(f"- only in {ids[0]}, + only in {ids[1]}")
    lines = [f"- {guard.text}" for guard in sides[0]] + [f"+ {guard.text}" for guard in sides[1]]
    if first.options != second.options:
        lines += [f"- options: {first.options}", f"+ options: {second.options}"]
    say(*lines or ["their guards are the same"])


@click.command()
@_report_argument
@click.option("-f", "--function", "name", default="", help="Only functions with this in the name.")
@click.option("--all", "everything", is_flag=True, help="Show parameters and Dynamo's boilerplate.")
@click.option("--diff", nargs=2, metavar="ID ID", help="Show how two guard sets differ.")
@json_option
def guards(
    path: Path | None, name: str, everything: bool, diff: tuple[str, str] | None, as_json: bool
) -> None:
    """Show each function's guard sets, with their executables and hits.

    A guard set is the conditions under which Dynamo reuses a graph. REPORT is a file saved by
    `dynaxla run --report`; the default is the last run.

    \b
      dynaxla guards
      dynaxla guards --diff 0/0 0/1
    """
    report = reports.load(path or last_report())
    graphs = report.graphs
    if diff:
        _print_difference(graphs, diff, everything, as_json)
        return
    functions = [group for group in _by_function(graphs) if name in group[0].function]
    if name and not functions:
        raise Failure(f"no compiled function has {name!r} in its name")

    def shown(graph: Graph, group: list[Graph]) -> list[Guard]:
        return graph.guards if everything else guard_sets.telling(graph, group, _GUARDS_SHOWN)

    if as_json:
        print_json([vars(g) | {"guards": shown(g, group)} for group in functions for g in group])
        return
    if not functions:
        say(text.why_xla_never_ran(graphs, report.failure))
        return
    say(*_summary(functions))
    for group in functions:
        first = group[0]
        say("")
        count = text.counted(len(group), "guard set")
        heading(f"{first.function} ({short_path(first.file)}:{first.line}): {count}")
        for graph in group:
            _print_guard_set(graph, shown(graph, group))


@click.command()
@_report_argument
@click.option("--check", is_flag=True, help="Exit with 1 if anything was compiled more than once.")
@json_option
def recompiles(path: Path | None, check: bool, as_json: bool) -> None:
    """Show every compilation in order: its trigger, its cost and a remedy.

    REPORT is a file saved by `dynaxla run --report`; the default is the last run.
    """
    report = reports.load(path or last_report())
    compilations = timeline.compilations(report)
    further = [compilation for compilation in compilations if compilation.is_recompilation]
    if as_json:
        print_json(compilations)
    elif not compilations:
        say(text.why_xla_never_ran(report.graphs, report.failure))
    else:
        for each in compilations:
            what = "guard set" if each.level == "graph" else "a further executable in guard set"
            heading(
                f"at {each.at:.2f} s  {each.name}: {what} {each.guard_set}, "
                f"cost {each.seconds:.2f} s"
            )
            say(f"    trigger: {each.trigger or 'the first call'}")
            if each.is_warm_up:
                say("    asked for by dynaxla.warmup")
            if each.remedy:
                say(f"    remedy:  {each.remedy}")
        cost = f", which cost {timeline.recompiling_seconds(report):.2f} s" if further else ""
        say(text.counted(len(further), "recompilation") + cost)
    if check and further:
        raise SystemExit(1)
