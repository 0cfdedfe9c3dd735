"""What becomes of each ATen op."""

import difflib
from dataclasses import dataclass

from dynaxla import targets
from dynaxla.compat import catalog
from dynaxla.compat.operators import named, operator_of
from dynaxla.frontend.decompositions import decompositions
from dynaxla.ir import traits
from dynaxla.lowering.table import USER_RULES, ops_with_rules, rules_for
from dynaxla.passes import data_dependent

_TARGET = targets.NATIVE[targets.HOST].name
_NAMESPACES = ("aten", "prims")
# torch.linalg.svd is aten.linalg_svd.
_PREFIXES = ("linalg", "fft", "special")
_RECURRENT = (
    "Dynamo leaves recurrent layers to eager; "
    "with torch._dynamo.config.allow_rnn = True they are loops in XLA"
)
_CTC = "CTC has no rule, and by default Dynamo breaks the graph at it"
# torch could decompose these, but never gets to.
_LEFT_TO_EAGER = {
    **dict.fromkeys(("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu"), _RECURRENT),
    "aten.ctc_loss": _CTC,
}


@dataclass
class Support:
    op: str
    status: str
    """lowered, decomposed or aten."""
    how: str


def _support(name: str) -> Support:
    if name in USER_RULES:
        return Support(name, "lowered", f"by {USER_RULES[name].function}")
    if rules := rules_for(name, _TARGET):
        function = rules[-1].function
        return Support(name, "lowered", f"by {getattr(function, 'func', function).__module__}")
    op = named(name)
    if op.packet in _LEFT_TO_EAGER:
        return Support(name, "aten", _LEFT_TO_EAGER[op.packet])
    if op.function in decompositions() or op.function in data_dependent.SPLITS:
        return Support(name, "decomposed", "by dynaxla, into other ops")
    if catalog.is_composite(op.function):
        return Support(name, "decomposed", "by torch, into other ops")
    namespace, packet, overload = name.split(".")
    pure = f"{namespace}.{packet.removesuffix('_')}.{overload}"
    if traits.of(op).mutating and pure != name and pure in catalog.overload_names(namespace):
        return Support(name, _support(pure).status, f"as {pure}")
    if traits.of(op).view:
        return Support(name, "aten", "a view, which copies nothing")
    return Support(name, "aten", "it has no rule, so it runs between XLA segments")


def _is_library(namespace: str) -> bool:
    return namespace not in ("torch", *_PREFIXES) and bool(catalog.overload_names(namespace))


def everything_supported() -> list[Support]:
    decomposed = {operator_of(op).name for op in (*decompositions(), *data_dependent.SPLITS)}
    return [_support(name) for name in sorted(ops_with_rules(_TARGET) | decomposed)]


def look_up(query: str) -> list[Support]:
    """Every overload that `query` names, but for those with ``out=``. Raises LookupError."""
    words = query.strip().replace("::", ".").removeprefix("torch.ops.").split(".")
    if ".".join(words) in ops_with_rules(_TARGET):
        return [_support(".".join(words))]
    namespace = "aten"
    if len(words) > 1 and (words[0] in _NAMESPACES or _is_library(words[0])):
        namespace, *words = words
    elif words[0] in ("torch", "F", "Tensor", *_PREFIXES):
        words = ["_".join(words[-2:]) if {*words[-2:-1]} & {*_PREFIXES} else words[-1]]
    known = catalog.overload_names(namespace)
    wanted = ".".join([namespace, *words])
    found = [name for name in known if name == wanted or name.startswith(f"{wanted}.")]
    if not found:
        nearest = difflib.get_close_matches(words[0], {name.split(".")[1] for name in known}, 3)
        hint = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
        raise LookupError(f"torch has no op {wanted}{hint}")
    plain = [name for name in found if not catalog.has_out_argument(named(name).function)]
    return [_support(name) for name in plain or found]
