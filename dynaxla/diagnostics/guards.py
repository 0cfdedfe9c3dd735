"""Sort Dynamo's guards into those that a user can act on, and the rest."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from dynaxla.diagnostics.report import Graph, Guard

_KINDS = ("tensor", "shape", "value", "state", "parameter", "boilerplate")
_TENSOR = re.compile(
    r"check_tensor\((?P<name>.+), (?P<type>\w+), DispatchKeySet\((?P<keys>.*?)\), "
    r"torch\.(?P<dtype>\w+), device=(?P<index>\w+), requires_grad=(?P<grad>\w+), "
    r"size=(?P<size>\[.*?\]), stride=(?P<stride>\[.*?\])\)"
)
_SIZE = re.compile(r"\.(size|stride|storage_offset)\(\)")
_FLOAT = re.compile(r"(\S+) == (-?(\d+\.\d*|\d+(\.\d*)?e[-+]\d+|inf))")
_INTERNAL = re.compile(r"__\w+__|__import_|___\w+\(|\btorch\.(_|fx)|\._\w*hooks|\._modules|isnan\(")
# How torch 2.11 says that a float is no NaN.
_EQUALS_ITSELF = re.compile(r"^(.+) == \1$")
_VALUE_GUARDS = ("EQUALS_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH", "LENGTH_CHECK")
_SYMBOLIC_GUARDS = ("LAMBDA_GUARD", "SYMBOLIC_SHAPE_GUARD")


def _tensor(found: re.Match[str]) -> Guard:
    size, stride = (found[name].replace("None", "*") for name in ("size", "stride"))
    keys = found["keys"].split(", ")
    facts = [f"{found['name']}: {found['dtype']}{size}", f"stride {stride}"]
    if keys[0] != "CPU":
        facts.append(keys[0].lower() + ("" if found["index"] == "None" else f":{found['index']}"))
    if found["grad"] == "True":
        facts.append("requires grad")
    if not any(key.startswith("Autograd") for key in keys):
        facts.append("inference tensor")
    return Guard("parameter" if found["type"] == "Parameter" else "tensor", ", ".join(facts))


def _global_state(code: str) -> Iterator[Guard]:
    try:
        state = json.loads(code.partition(" against ")[2])
        yield from [Guard("state", f"{name} == {value}") for name, value in state.items()]
    except (AttributeError, ValueError):
        yield Guard("boilerplate", code)


def _is_internal(code: str) -> bool:
    return bool(_INTERNAL.search(code) or _EQUALS_ITSELF.match(code))


def classify(raw: Iterable[tuple[str, str]]) -> list[Guard]:
    """`raw` has the type and the code of each of Dynamo's guards."""
    guards: list[Guard] = []
    for type_, code in raw:
        if found := _TENSOR.match(code):
            guards.append(_tensor(found))
        elif type_ == "GLOBAL_STATE":
            guards.extend(_global_state(code))
        elif type_ not in _VALUE_GUARDS + _SYMBOLIC_GUARDS or _is_internal(code):
            guards.append(Guard("boilerplate", code))
        else:
            guards.append(Guard("shape" if _SIZE.search(code) else "value", code))

    def rank(guard: Guard) -> tuple[int, int]:
        """Arguments come before the attributes of modules."""
        return _KINDS.index(guard.kind), re.split("[ :]", guard.text)[0].count(".")

    return sorted(dict.fromkeys(guards), key=rank)


def specialized_floats(guards: Iterable[Guard]) -> list[str]:
    return [
        guard.text for guard in guards if guard.kind == "value" and _FLOAT.fullmatch(guard.text)
    ]


def telling(graph: Graph, siblings: Sequence[Graph], limit: int) -> list[Guard]:
    """The guards to show: all that set `graph` apart, and up to `limit` that its siblings share."""
    shared = set(graph.guards).intersection(*(sibling.guards for sibling in siblings))
    usual = [guard for guard in graph.guards if guard.kind in _KINDS[:3] and guard in shared]
    kept = set(usual[:limit])
    return [g for g in graph.guards if g in kept or (g not in shared and g.kind != "boilerplate")]


def only_in(graph: Graph, other: Graph) -> list[Guard]:
    theirs = set(other.guards)
    return [guard for guard in graph.guards if guard not in theirs]
