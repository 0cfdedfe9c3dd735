"""What would prevent a recompilation, in words that the caller can act on."""

import re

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
        "pass {0} as a tensor, torch.tensor({0}), or compile with dynamic=True",
    ),
    (r"^(\S+) == -?\d+$", "pass {0} as a tensor, or compile with dynamic=True"),
    (r"^(\S+) (?:==|is) ", "keep {0} the same, or use it outside the compiled function"),
    (r"___check_(?:obj|type)_id\((.+?), \d+", "pass the same kind of object as {0} each time"),
]
_DTYPES = {"Float": "float32", "Double": "float64", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Half": "float16", "BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8"}


def _by_pattern(trigger: str) -> str:
    for pattern, remedy in _REMEDIES:
        if found := re.search(pattern, trigger):
            words = [word for word in found.groups() if word is not None]
            words[1:] = [_DTYPES.get(word, word) for word in words[1:]]
            return remedy.format(*words)
    return "keep what this guard reads the same between calls" if trigger else ""


def for_graph(graph: GraphRecord) -> str:
    if graph.is_warm_up:
        return ""
    if graph.is_duplicate:
        return f"{AHEAD} before the threads start"
    if found := _LAYER_NUMBER.match(graph.trigger):
        return f"each layer has its own {found[0]}: compile the whole model, not each layer"
    if graph.trigger and graph.made_by:
        return (
            f"{graph.made_by} makes these arguments itself: compile with dynamic=True, for one "
            f"graph for the prompt and one for the later tokens, and {AHEAD}"
        )
    if _UNNAMED.search(graph.trigger):
        how = "compile with dynamic=True" if _ON_SIZE.search(graph.trigger) else AHEAD
        return f"this value is made inside the function, before a graph break: {how}"
    return _by_pattern(graph.trigger)


def _worthwhile(graph: GraphRecord, record: SegmentRecord) -> dict[str, list[int]]:
    """For each symbol that has been padded, the largest bucket so far and a few that save much."""
    sizings = [executable.variant.sizing for executable in list(record.executables)]
    seen: dict[str, set[int]] = {}
    for name, size in (pair for sizing in sizings for pair in sizing.exact + sizing.capacities):
        seen.setdefault(name, set()).add(size)
    tops = {name: max(sizes) for name, sizes in seen.items()}
    seconds, buckets = Ladder(record.segment, graph.options).seconds, {}
    for name in {name for sizing in sizings for name, _ in sizing.capacities}:
        kept = [tops[name]]
        for size in sorted(seen[name], reverse=True):
            saved = seconds(tops | {name: kept[0]}) - seconds(tops | {name: size})
            if size * _BUCKET_RATIO <= kept[0] and saved > _SECONDS_WORTH_A_BUCKET:
                kept.insert(0, size)
        buckets[name] = kept
    return buckets


def for_buckets(graph: GraphRecord, record: SegmentRecord) -> str:
    """The options hold for all graphs of a function, so the advice draws on them all."""
    if graph.made_by:
        return f"{graph.made_by} makes these sizes itself: {AHEAD}"
    advised: dict[str, list[int]] = {}
    siblings = [other for other in list(records.live) if other.function == graph.function]
    segments = [(g, s) for g in siblings for plan in list(g.plans.values()) for s in plan.segments]
    for owner, segment in [*segments, (graph, record)]:
        for name, buckets in _worthwhile(owner, segment).items():
            axis = next((axis for axis, symbol in owner.axes.items() if symbol == name), "")
            if axis and not _UNNAMED.search(axis) and buckets[-1] >= advised.get(axis, [0])[-1]:
                advised[axis] = buckets
    # Axes that keep in step, such as those of a list of tensors, would make the line endless.
    if not advised or len(advised) > _AXES_ADVISED:
        return f"{AHEAD}, or use options={{'compile': 'background'}}"
    return f"{AHEAD}, or pad to fewer sizes: options={{'buckets': {dict(sorted(advised.items()))}}}"
