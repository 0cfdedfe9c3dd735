"""Say why something was compiled again, and what would prevent that."""

import logging
import threading
import warnings
from collections.abc import Hashable, Mapping

from dynaxla.compat import dynamo, frame_hooks
from dynaxla.compat.observers import recompiles_log
from dynaxla.compiler import records
from dynaxla.compiler.records import ExecutableRecord, GraphRecord, SegmentRecord, Variant
from dynaxla.diagnostics import remedies, text
from dynaxla.errors import DynaxlaWarning
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.options import Options, forget_said, warn_once

log = logging.getLogger("dynaxla")

# Buckets stop recompiling by themselves, so they get a higher limit than exact sizes.
_EXACT_SIZES_BEFORE_WARNING = 10
_EXECUTABLES_BEFORE_WARNING = 32
_AXES_SHOWN = 6

_warned: set[Hashable] = set()


def held(sizing: Sizing) -> dict[str, str]:
    """The exact size or the bucket of each symbol, in words."""
    exact = {name: f"size {size}" for name, size in sizing.exact}
    return exact | {name: f"bucket {capacity}" for name, capacity in sizing.capacities}


def why_exact(segment: Segment, name: str, options: Options) -> str:
    """Empty if the symbol can be padded."""
    return segment.exact.get(name) or ("shapes='exact'" if options.shapes == "exact" else "")


def _besides_sizes(alike: list[Variant], new: Variant) -> tuple[str, str]:
    if new in alike:
        return (
            "it had been unloaded to make room",
            "raise DYNAXLA_MAX_EXECUTABLES, or vm.max_map_count",
        )
    if alike[-1].threads != new.threads:
        cause = f"torch.get_num_threads(): {alike[-1].threads} -> {new.threads}"
        return cause, "set the number of threads before the first call"
    before, now = vars(alike[-1].settings), vars(new.settings)
    changes = [
        f"{name}: {before[name]} -> {now[name]}" for name in now if before[name] != now[name]
    ]
    return "; ".join(changes), "change torch's settings before the first call"


def _cause_and_remedy(
    graph: GraphRecord, record: SegmentRecord, new: ExecutableRecord, values: Mapping[str, int]
) -> tuple[str, str]:
    segment = record.segment
    earlier = [old for old in list(record.executables) if old is not new]
    if alike := [old.variant for old in earlier if old.variant.sizing == new.variant.sizing]:
        return _besides_sizes(alike, new.variant)
    before, now = held(earlier[-1].variant.sizing), held(new.variant.sizing)
    padded = dict(new.variant.sizing.capacities)
    changes, remedy = [], ""
    for name in (name for name in now if before.get(name) != now[name]):
        origin = segment.symbols[name].origin
        change = f"{before.get(name, 'any size')} -> {now[name]}"
        if name in padded:
            change += f" (size {values[name]})"
        elif reason := why_exact(segment, name, graph.options):
            change += f" (stays exact: {reason})"
            remedy = f"pad {origin} to a few sizes yourself, or move that op out of the function"
            if name not in segment.exact:
                remedy = "use options={'shapes': 'bucket'}"
            elif graph.made_by:
                remedy = remedies.for_library(graph, "sizes")
        changes.append((origin, change))
    return text.of_sizes(changes), remedy or remedies.for_buckets(graph, record)


def _warn_once(graph: GraphRecord, message: str) -> None:
    frame = graph.frame
    if graph.function not in _warned and not records.are_expected.get():
        _warned.add(graph.function)
        warnings.warn_explicit(
            f"{frame.name} keeps recompiling: {message}. "
            "TORCH_LOGS=recompiles shows each compilation.",
            DynaxlaWarning,
            frame.file or frame.name,
            frame.line,
        )


def _came_or_went(graph: GraphRecord) -> str:
    earlier = [g.arguments for g in list(records.live) if g.frame.code is graph.frame.code]
    own = graph.arguments
    nearest = min(earlier, key=lambda other: (len(other ^ own), sorted(other)), default=own)
    changes = (
        (own - nearest, "is passed now, and was not"),
        (nearest - own, "is no longer passed"),
    )
    return "; ".join(f"{', '.join(sorted(names))} {verb}" for names, verb in changes if names)


def note_circumstances(graph: GraphRecord) -> None:
    """Add what can be seen only while Dynamo is compiling the graph."""
    graph.started, graph.made_by = dynamo.start_of_tracing(), dynamo.library_caller()
    graph.is_dynamic, graph.arguments = dynamo.is_dynamic(), dynamo.given_arguments()
    graph.is_inner = not frame_hooks.is_outermost_frame()
    graph.new_arguments = _came_or_went(graph)
    graph.follows_tracing = dynamo.is_tracing_a_call()
    graph.is_warm_up = records.are_expected.get()
    # With options that differ only in spelling, the guards hold but the backend is another.
    may_race = threading.active_count() > 1 and "BACKEND_MATCH" not in graph.trigger
    graph.is_duplicate = may_race and any(
        (other.frame.code, other.options) == (graph.frame.code, graph.options)
        and dynamo.accepts_current_call(other.frame)
        for other in list(records.live)
    )
    if graph.is_duplicate:
        graph.trigger = remedies.RACE


def _check_named_axes(graph: GraphRecord) -> None:
    """Only a function's whole graph has all the inputs that the user may have meant."""
    changing = [axis for axis, symbol in graph.axes.items() if symbol and "[-" not in axis]
    if not graph.options.axis_buckets or not changing or graph.breaks or dynamo.all_breaks():
        return
    known = {
        a for other in list(records.live) if other.options == graph.options for a in other.axes
    }
    for axis, _ in graph.options.axis_buckets:
        if axis not in known:
            warn_once(
                f"option 'buckets' names {axis}, but no input of {graph.frame.name} has that axis; "
                f"those that change are {', '.join(changing[:_AXES_SHOWN])}"
            )


def note_graph(graph: GraphRecord) -> None:
    _check_named_axes(graph)
    count = graph.frame.guard_set + 1
    if graph.trigger and count - frame_hooks.uncounted_graphs() >= max(dynamo.recompile_limit(), 2):
        _warn_once(
            graph,
            f"it has {count} guard sets, the last because of {graph.trigger}. "
            f"Remedy: {remedies.for_graph(graph)}",
        )


def note_executable(
    graph: GraphRecord, record: SegmentRecord, new: ExecutableRecord, values: Mapping[str, int]
) -> None:
    """Add `new` to the segment's record."""
    new.is_warm_up = records.are_expected.get()
    record.executables.append(new)
    if record.executables[0] is not new:
        new.cause, new.remedy = _cause_and_remedy(graph, record, new, values)
    if new.is_warm_up:
        new.remedy = ""
    name = record.segment.name
    verb = "XLA compiled" if new.origin == "compiled" else "the disk cache supplied"
    miss = f"; disk cache: {new.miss}" if new.miss else ""
    log.debug("%s %s in %.3f s%s", verb, name, new.seconds, miss)
    if cause := new.cause or (graph.trigger and f"a new guard set, after {graph.trigger}"):
        where = f"{graph.frame.file}:{graph.frame.line}"
        message = "dynaxla: %s %s (%s) in %.3f s, for %s"
        recompiles_log.debug(message, verb, name, where, new.seconds, cause)
    unplanned = [old for old in list(record.executables) if not old.is_warm_up]
    compiled = [old.variant.sizing for old in unplanned if old.origin == "compiled"]
    exact_sizes = {sizing.exact for sizing in compiled}
    if len(exact_sizes) >= _EXACT_SIZES_BEFORE_WARNING or (
        len(compiled) >= _EXECUTABLES_BEFORE_WARNING
    ):
        _warn_once(
            graph,
            f"XLA has compiled it {len(compiled)} times, last for {new.cause}. "
            f"Remedy: {new.remedy}",
        )


def forget_warnings() -> None:
    _warned.clear()
    forget_said()
