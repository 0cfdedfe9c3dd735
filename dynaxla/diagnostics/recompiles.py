"""Say why something was compiled again, and what would prevent that."""

import logging
import re
import warnings
from collections.abc import Mapping

from dynaxla.compat import dynamo, observers
from dynaxla.compiler.records import ExecutableRecord, GraphRecord, SegmentRecord, Variant
from dynaxla.errors import DynaxlaWarning
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.options import Options, forget_said

log = logging.getLogger("dynaxla")
recompiles_log = observers.recompiles_logger()

# Buckets come to an end by themselves, so they are given longer than exact sizes.
_EXACT_SIZES_BEFORE_WARNING = 10
_EXECUTABLES_BEFORE_WARNING = 32

_REMEDIES = [
    (
        r"tensor '(.+)' size mismatch at index (\d+)\. expected \S+, actual [01]$|"
        r"tensor '(.+)' size mismatch at index (\d+)\. expected [01],",
        "torch compiles sizes 0 and 1 apart: call torch._dynamo.decorators.mark_unbacked({0}, {1}),"
        " or accept this one extra graph",
    ),
    (
        r"^2 <= (.+)\.size\(\)\[(\d+)\]",
        "torch compiles sizes 0 and 1 apart: call torch._dynamo.decorators.mark_unbacked({0}, {1}),"
        " or accept this one extra graph",
    ),
    (
        r"tensor '(.+)' size mismatch at index (\d+)",
        "call torch._dynamo.mark_dynamic({0}, {1}) before the first call",
    ),
    (
        r"tensor '(.+)' dtype mismatch\. expected (\w+)",
        "give {0} one dtype: convert it to {1} before the call",
    ),
    (r"tensor '(.+)' stride mismatch", "give {0} one layout: pass {0}.contiguous()"),
    (r"tensor '(.+)' rank mismatch", "give {0} one number of axes: reshape it before the call"),
    (r"tensor '(.+)' requires_grad mismatch", "let {0} always, or never, require gradients"),
    (
        r"tensor '(.+)' dispatch key set mismatch",
        "make {0} the same way each time: on one device, and in or out of inference_mode",
    ),
    (r"GLOBAL_STATE changed: (.+?)\s*$", "keep {0} the same around every call"),
    (r"BACKEND_MATCH", "pass the same options to every torch.compile of this function"),
    (r"^len\((.+)\) [=!]= \d+", "give {0} one length, or stack its items into a tensor"),
    (r"^(.*\.training) == ", "none is needed if {0} switches between train() and eval()"),
    (r"\.size\(\)\[\d+\]", "the code branches on this size: remove the branch, or pad the input"),
    (
        r"^(\S+) == -?(?:\d+\.\d*|\d+(?:\.\d*)?e[-+]\d+)$",
        "pass {0} as a tensor, torch.tensor({0}), or compile with dynamic=True",
    ),
    (r"^(\S+) == -?\d+$", "pass {0} as a tensor, or compile with dynamic=True"),
    (r"^(\S+) (?:==|is) ", "keep {0} the same, or use it outside the compiled function"),
    (r"___check_(?:obj|type)_id\((.+?), \d+", "pass the same kind of object as {0} each time"),
]
_DTYPES = {"Float": "float32", "Double": "float64", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Half": "float16", "BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8"}

_warned: set[tuple[str, int, str]] = set()


def remedy_for_guard(trigger: str) -> str:
    for pattern, remedy in _REMEDIES:
        if found := re.search(pattern, trigger):
            words = [word for word in found.groups() if word is not None]
            words[1:] = [_DTYPES.get(word, word) for word in words[1:]]
            return remedy.format(*words)
    return "keep what this guard reads the same between calls" if trigger else ""


def held(sizing: Sizing) -> dict[str, str]:
    """Each symbol as an executable has it."""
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
    record: SegmentRecord, new: ExecutableRecord, values: Mapping[str, int], options: Options
) -> tuple[str, str]:
    segment, earlier = record.segment, list(record.executables)
    if alike := [old.variant for old in earlier if old.variant.sizing == new.variant.sizing]:
        return _besides_sizes(alike, new.variant)
    before, now = held(earlier[-1].variant.sizing), held(new.variant.sizing)
    padded = dict(new.variant.sizing.capacities)
    causes, remedy = [], ""
    for name in (name for name in now if before.get(name) != now[name]):
        origin = segment.symbols[name].origin
        cause = f"{origin}: {before.get(name, 'any size')} -> {now[name]}"
        if name in padded:
            cause += f" (size {values[name]})"
        elif reason := why_exact(segment, name, options):
            cause += f" (stays exact: {reason})"
            remedy = f"pad {origin} to a few sizes yourself, or move that op out of the function"
            if name not in segment.exact:
                remedy = "use options={'shapes': 'bucket'}"
        causes.append(cause)
    if padded and not remedy:
        seen = [size for old in earlier for _, size in old.variant.sizing.capacities]
        top = max([*seen, *padded.values()])
        remedy = f"state as few buckets as you can afford to pad to: options={{'buckets': [{top}]}}"
    return "; ".join(causes), remedy


def _warn_once(graph: GraphRecord, message: str) -> None:
    frame = graph.frame
    if (identity := (frame.file, frame.line, frame.name)) not in _warned:
        _warned.add(identity)
        warnings.warn_explicit(
            f"{frame.name} keeps recompiling: {message}. "
            "TORCH_LOGS=recompiles shows each compilation.",
            DynaxlaWarning,
            frame.file or frame.name,
            frame.line,
        )


def note_graph(graph: GraphRecord) -> None:
    count = graph.frame.guard_set + 1
    if graph.trigger and count >= max(dynamo.recompile_limit(), 2):
        _warn_once(
            graph,
            f"it has {count} guard sets, the last because of {graph.trigger}. "
            f"Remedy: {remedy_for_guard(graph.trigger)}",
        )


def note_executable(
    graph: GraphRecord, record: SegmentRecord, new: ExecutableRecord, values: Mapping[str, int]
) -> None:
    """Add `new` to the segment's record."""
    if record.executables:
        new.cause, new.remedy = _cause_and_remedy(record, new, values, graph.options)
    record.executables.append(new)
    name = record.segment.name
    verb = "XLA compiled" if new.origin == "compiled" else "the disk cache supplied"
    miss = f"; disk cache: {new.miss}" if new.miss else ""
    log.debug("%s %s in %.3f s%s", verb, name, new.seconds, miss)
    if cause := new.cause or (graph.trigger and f"a new guard set, after {graph.trigger}"):
        where = f"{graph.frame.file}:{graph.frame.line}"
        message = "dynaxla: %s %s (%s) in %.3f s, for %s"
        recompiles_log.debug(message, verb, name, where, new.seconds, cause)
    compiled = [old.variant.sizing for old in record.executables if old.origin == "compiled"]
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
