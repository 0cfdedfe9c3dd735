"""Turn the runtime's records into the plain data of a report."""

from collections.abc import Iterable

from dynaxla.compat import dynamo
from dynaxla.compiler.records import ExecutableRecord, GraphRecord, SegmentRecord
from dynaxla.diagnostics import guards, recompiles, remedies, report, text
from dynaxla.ir.plan import Place
from dynaxla.options import Options

_IN_ATEN = (Place.FALLBACK, Place.REQUESTED, Place.DELEGATED)


def guards_of(graph: GraphRecord) -> list[report.Guard]:
    return guards.classify(dynamo.guards_of(graph.frame))


def breaks(found: Iterable[tuple[str, str]]) -> list[report.Break]:
    return [report.Break(reason, source) for reason, source in dict.fromkeys(found)]


def _executable(segment: SegmentRecord, record: ExecutableRecord) -> report.Executable:
    symbols, held = segment.segment.symbols, recompiles.held(record.variant.sizing)
    return report.Executable(
        sizes=text.of_sizes((symbols[name].origin, size) for name, size in held.items()),
        origin=record.origin,
        started=record.started,
        seconds=record.seconds,
        runs=record.runs,
        key=record.key,
        miss=record.miss,
        cause=record.cause,
        remedy=record.remedy,
        is_warm_up=record.is_warm_up,
    )


def _segment(record: SegmentRecord, options: Options) -> report.Segment:
    segment, executables = record.segment, list(record.executables)
    held = [recompiles.held(executable.variant.sizing) for executable in executables]
    symbols = [
        report.Symbol(
            name,
            segment.symbols[name].origin,
            list(dict.fromkeys(sizes[name] for sizes in held if name in sizes)),
            recompiles.why_exact(segment, name, options),
        )
        for name in segment.sizing
    ]
    described = [_executable(record, executable) for executable in executables]
    return report.Segment(
        segment.name,
        len(segment.nodes),
        symbols,
        described,
        record.served_in_aten,
        record.served_by_larger_bucket,
        len(record.queued),
    )


def _fallbacks(graph: GraphRecord) -> list[report.Fallback]:
    calls: dict[tuple[str, str, str, bool], int] = {}
    for plan in list(graph.plans.values()):
        for node in plan.other_steps:
            if node.place in _IN_ATEN:
                where = node.op.name, node.reason, node.source, node.place is Place.DELEGATED
                calls[where] = calls.get(where, 0) + plan.calls
    return [report.Fallback(*where[:3], count, where[3]) for where, count in calls.items()]


def graph(record: GraphRecord, guard_set: list[report.Guard]) -> report.Graph:
    frame, options = record.frame, record.options
    segments = [segment for plan in list(record.plans.values()) for segment in plan.segments]
    return report.Graph(
        id=frame.compile_id,
        function=frame.name,
        file=frame.file,
        line=frame.line,
        options=options.affecting_code(),
        trigger=record.trigger,
        remedy=remedies.for_graph(record),
        started=record.started,
        seconds=record.seconds,
        plan_cache=record.plan_cache,
        calls=record.calls,
        guards=guard_set,
        specialized_floats=guards.specialized_floats(guard_set),
        breaks=breaks(record.breaks),
        segments=[_segment(segment, options) for segment in segments],
        fallbacks=_fallbacks(record),
        is_warm_up=record.is_warm_up,
    )


def to_paste(graphs: Iterable[GraphRecord]) -> dict[str, str]:
    by_function: dict[object, list[GraphRecord]] = {}
    for each in graphs:
        by_function.setdefault(each.function, []).append(each)
    dearest_first = sorted(by_function.values(), key=lambda own: -sum(g.seconds for g in own))
    advice = {own[0].frame.name: remedies.to_paste(own) for own in dearest_first}
    return {name: words for name, words in advice.items() if words}
