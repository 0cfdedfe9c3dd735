"""What would prevent a recompilation, in words that the caller can act on."""

import re
from collections.abc import Sequence

from dynaxla.compiler import records
from dynaxla.compiler.buckets import Ladder
from dynaxla.compiler.records import GraphRecord, SegmentRecord

AHEAD = "compile ahead with dynaxla.warmup"
RACE = "a race between threads: another graph already serves this call"

# Advised buckets are at least this far apart, and a smaller one must save this much.
_BUCKET_RATIO = 4
_SECONDS_WORTH_A_BUCKET = 1e-3
_AXES_ADVISED = 6
# Dynamo's names for what is on Python's stack at a graph break.
_UNNAMED = re.compile(r"___stack\d|__nested_frame_values")
_LAYER_NUMBER = re.compile(r"self\.[\w.]*layer_(idx|id|number)\b")
_ON_SIZE = re.compile(r"size mismatch|\.size\(\)\[")
_ON_NUMBER = re.compile(r"^\S+ == -?\d[\d.e+-]*$")
# Dynamo never makes a symbol of a number that a module or a global holds.
_HELD = re.compile(r"^(?:self|fn|eager)\.")

_REMEDIES = [
    (
        r"tensor '(.+)' size mismatch at index (\d+)\. expected \S+, actual [01]$|"
        r"tensor '(.+)' size mismatch at index (\d+)\. expected [01],|"
        # With an upper bound too, it is the user's branch.
        r"^2 <= (.+?)\.size\(\)\[(\d+)\](?!.*<= \d)",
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
        "pass {0} as a tensor, torch.tensor({0}){or_dynamic}",
    ),
    (r"^(\S+) == -?\d+$", "pass {0} as a tensor{or_dynamic}"),
    (r"^(\S+) (?:==|is) ", "keep {0} the same, or use it outside the compiled function"),
    (r"___check_(?:obj|type)_id\((.+?), \d+", "pass the same kind of object as {0} each time"),
]
_DTYPES = {"Float": "float32", "Double": "float64", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Half": "float16", "BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8"}


def _by_pattern(trigger: str, or_dynamic: str) -> str:
    for pattern, remedy in _REMEDIES:
        if found := re.search(pattern, trigger):
            words = [word for word in found.groups() if word is not None]
            words[1:] = [_DTYPES.get(word, word) for word in words[1:]]
            return remedy.format(*words, or_dynamic=or_dynamic)
    return "keep what this guard reads the same between calls" if trigger else ""


def wants_dynamic(graph: GraphRecord) -> bool:
    """Whether ``dynamic=True`` is not set, and would have spared this graph."""
    is_general = graph.is_dynamic or graph.options.varying or graph.is_warm_up
    is_on_size = re.search(r"size mismatch.*expected (?![01],)\d+, actual (?![01]$)", graph.trigger)
    is_on_number = _ON_NUMBER.match(graph.trigger) and not _HELD.match(graph.trigger)
    return not is_general and not graph.new_arguments and bool(is_on_size or is_on_number)


def for_library(graph: GraphRecord, things: str) -> str:
    how = AHEAD if graph.options.varying else f"use dynaxla.optimize(model), and {AHEAD}"
    return f"{graph.made_by} makes these {things} itself: {how}"


def for_graph(graph: GraphRecord) -> str:
    trigger = graph.trigger
    if graph.is_warm_up or not trigger:
        return ""
    if graph.is_duplicate:
        return f"{AHEAD} before the threads start"
    if found := _LAYER_NUMBER.match(trigger):
        return f"each layer has its own {found[0]}: compile the whole model, not each layer"
    if graph.made_by:
        return "; ".join(filter(None, [graph.new_arguments, for_library(graph, "arguments")]))
    if graph.new_arguments and not graph.is_inner:
        return f"{graph.new_arguments}: pass the same arguments in every call"
    how = "compile with dynamic=True" if wants_dynamic(graph) else AHEAD
    if _UNNAMED.search(trigger) or (graph.is_inner and _ON_SIZE.search(trigger)):
        return f"this value is made inside the function, before a graph break: {how}"
    if _HELD.match(trigger) and _ON_NUMBER.match(trigger):
        return f"torch takes {trigger.split()[0]} for a constant: keep it in a tensor"
    is_general = graph.is_dynamic or graph.options.varying
    if is_general and re.search(r"size mismatch.*expected (?![01],)\d+, actual (?![01]$)", trigger):
        return "the code needs the value of this size: pad the input to a few sizes"
    return _by_pattern(trigger, "" if is_general else ", or compile with dynamic=True")


def _worthwhile(graph: GraphRecord, record: SegmentRecord) -> dict[str, list[int]]:
    """For each symbol that has been padded, the largest bucket so far and a few that save much."""
    sizings = [executable.variant.sizing for executable in list(record.executables)]
    seen: dict[str, set[int]] = {}
    for name, size in (pair for sizing in sizings for pair in sizing.exact + sizing.capacities):
        seen.setdefault(name, set()).add(size)
    tops = {name: max(sizes) for name, sizes in seen.items()}
    seconds, buckets = Ladder(record.segment, graph.options).seconds, {}
    padded = [pair for sizing in sizings for pair in sizing.capacities]
    for name in dict(padded):
        kept = [tops[name]]
        # The exact size of a first call would only bring its executable back.
        for size in sorted({size for own, size in padded if own == name}, reverse=True):
            saved = seconds(tops | {name: kept[0]}) - seconds(tops | {name: size})
            if size * _BUCKET_RATIO <= kept[0] and saved > _SECONDS_WORTH_A_BUCKET:
                kept.insert(0, size)
        buckets[name] = kept
    return buckets


def buckets_for(graph: GraphRecord, record: SegmentRecord) -> dict[str, list[int]]:
    """The options hold for all graphs of a function, so the advice draws on them all."""
    advised: dict[str, list[int]] = {}
    siblings = [other for other in list(records.live) if other.function == graph.function]
    segments = [(g, s) for g in siblings for plan in list(g.plans.values()) for s in plan.segments]
    for owner, segment in [*segments, (graph, record)]:
        for name, buckets in _worthwhile(owner, segment).items():
            axis = next((axis for axis, symbol in owner.axes.items() if symbol == name), "")
            if axis and not _UNNAMED.search(axis) and buckets[-1] >= advised.get(axis, [0])[-1]:
                advised[axis] = buckets
    stated = dict(graph.options.axis_buckets)
    new = {
        a: own
        for a, own in sorted(advised.items())
        if own[-1] > max(stated.get(a) or graph.options.buckets or [0])
    }
    # Axes that keep in step, such as those of a list of tensors, would make the line endless.
    return new if len(new) <= _AXES_ADVISED and graph.options.shapes == "bucket" else {}


def for_buckets(graph: GraphRecord, record: SegmentRecord) -> str:
    if graph.made_by:
        return for_library(graph, "sizes")
    if buckets := buckets_for(graph, record):
        return f"{AHEAD}, or pad to fewer sizes: options={{'buckets': {buckets}}}"
    is_blocking = graph.options.compile == "blocking"
    return AHEAD + ", or use options={'compile': 'background'}" * is_blocking


def to_paste(graphs: Sequence[GraphRecord]) -> str:
    """What to add to the ``torch.compile`` of one function, so that it would wait less."""
    last, options = graphs[-1], dict[str, object]()
    segments = [(g, s) for g in graphs for plan in list(g.plans.values()) for s in plan.segments]
    repeated = [(g, s) for g, s in segments if any(e.remedy for e in list(s.executables))]
    if last.made_by and not last.options.varying and (repeated or graphs[1:]):
        return "" if last.is_warm_up else "dynaxla.optimize(model)"
    if repeated and last.options.shapes == "exact":
        options["shapes"] = "bucket"
    elif repeated and (buckets := buckets_for(*repeated[-1])):
        options["buckets"] = {a: list(own) for a, own in last.options.axis_buckets} | buckets
    elif repeated and last.options.compile == "blocking":
        options["compile"] = "background"
    dynamic = ["dynamic=True"] * any(map(wants_dynamic, graphs))
    return ", ".join(dynamic + [f"options={options}"] * bool(options))
