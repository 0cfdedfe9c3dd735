"""The named parts of an executable's key.

Plans are walked field by field, so a new field is part of the key unless it is listed here.
"""

import dataclasses
import enum
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import dynaxla
from dynaxla import pacing
from dynaxla.hlo import Module
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Segment, Sizing, SymbolInfo, TensorType, Var, with_bodies
from dynaxla.lowering import table
from dynaxla.options import Options
from dynaxla.settings import Settings

# Fields that describe the code without changing it. A segment's `exact`, `sizing` and `cost` only
# choose a Sizing, which is in the key itself.
_LEFT_OUT = {
    Node: ("source", "reason", "exact"),
    Segment: ("name", "exact", "sizing", "cost"),
    SymbolInfo: ("var", "origin", "sample"),
}
_SHAPES_SHOWN = 4


def digest(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:32]


def _read_source() -> str:
    root = Path(dynaxla.__file__).parent
    files = sorted(root.rglob("*.py"))
    code = b"\0".join(str(f.relative_to(root)).encode() + b"\0" + f.read_bytes() for f in files)
    return f"{dynaxla.__version__} {digest(code)}"


SOURCE = _read_source()
"""Read on import, so that it describes the code that runs even if an upgrade follows."""


@functools.cache
def _xla_flags() -> str:
    """Read once, as XLA reads it, so that the key holds the flags that are in force."""
    return os.environ.get("XLA_FLAGS", "").strip()


@functools.cache
def _fields(kind: type) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(f.name for f in dataclasses.fields(kind) if f.name not in _LEFT_OUT.get(kind, ()))


class _Walk:
    """Writes a segment down, with its variables numbered in order of appearance."""

    def __init__(self) -> None:
        self.numbers: dict[Var, int] = {}
        self.types: list[str] = []

    def text(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str | sizes.Size | enum.Enum):
            return repr(value)
        if isinstance(value, Var):
            pacing.give_way()
            if value not in self.numbers:
                self.numbers[value] = len(self.numbers)
                self.types.append(repr(value.type))
            return f"%{self.numbers[value]}"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self.text, value))}]"
        if isinstance(value, dict):
            return self.text(list(value.items()))
        if isinstance(value, set | frozenset):
            return self.text(sorted(value, key=repr))
        if isinstance(value, torch.Tensor):
            contents = digest(repr(value.tolist()))
            return f"tensor({value.dtype},{tuple(value.shape)},{value.stride()},{contents})"
        if (names := _fields(type(value))) is not None:  # type: ignore[arg-type]
            return type(value).__name__ + self.text([getattr(value, name) for name in names])
        return repr(value)


def op_names(nodes: Iterable[Node]) -> Iterator[str]:
    return (node.op.name for node in with_bodies(nodes))


def foreign_rules(segment: Segment) -> list[tuple[tuple[str, str], str]]:
    """The fingerprints of the rules from outside the package that the segment uses."""
    names = set(op_names(segment.nodes))
    return sorted(item for item in table.fingerprints().items() if item[0][0] in names)


def may_have_foreign_rules(segment: Segment) -> bool:
    """Whether another thread could have registered one, even briefly, during its lowering."""
    return not table.EVER_REPLACED.isdisjoint(op_names(segment.nodes))


def foreign_parts(segment: Segment, module: Module) -> dict[str, str]:
    """These replace those of `segment_parts`: only the module shows what such a rule computes."""
    unnamed = dataclasses.replace(module, name="")
    return {
        "graph": digest(" ".join(op_names(segment.nodes))),
        "rules": digest(repr([foreign_rules(segment), module.checks]) + unnamed.text),
    }


def segment_parts(segment: Segment) -> dict[str, str]:
    """Digests of the ops with their constants and of every tensor's type, under our own rules."""
    walk = _Walk()
    graph = digest(walk.text(segment))
    return {"graph": graph, "signature": digest("\n".join(walk.types)), "rules": digest("[]")}


def shapes_text(segment: Segment, sizing: Sizing) -> str:
    """Such as ``x: float32[<=16, 8]``. Parameters come last, and a long list is cut."""
    exact, capacities = dict(sizing.exact), dict(sizing.capacities)

    def dim_text(dim: sizes.Dim) -> str:
        bound = "<=" if sizes.symbols_of(dim) & capacities.keys() else ""
        return f"{bound}{sizes.substitute(dim, exact | capacities)}"

    tensors = [var for var in segment.inputs if isinstance(var.type, TensorType)]
    tensors.sort(key=lambda var: var.name.endswith(("weight", "bias")))
    shown = []
    for var in tensors[:_SHAPES_SHOWN]:
        dtype = str(var.tensor.dtype).removeprefix("torch.")
        label = f"{var.name}: " if var.name else ""
        shown.append(f"{label}{dtype}[{', '.join(map(dim_text, var.tensor.shape))}]")
    if len(tensors) > _SHAPES_SHOWN:
        shown.append(f"{len(tensors) - _SHAPES_SHOWN} more")
    return ", ".join(shown)


def parts(
    of_segment: Mapping[str, str],
    sizing: Sizing,
    settings: Settings,
    options: Options,
    target: Mapping[str, str],
    flags: Mapping[str, Any],
) -> dict[str, str]:
    """`target` names the compiler's version and the device."""
    stated = [f"{name}={size}" for name, size in sizing.exact]
    stated += [f"{name}<={capacity}" for name, capacity in sizing.capacities]
    return {
        **of_segment,
        "signature": " ".join([of_segment["signature"], *stated]),
        "options": options.affecting_code(),
        **environment(settings, target, flags),
    }


def environment(
    settings: Settings, target: Mapping[str, str], flags: Mapping[str, Any]
) -> dict[str, str]:
    return {
        "settings": str(settings),
        "dynaxla": SOURCE,
        "torch": str(torch.__version__),
        **target,
        "XLA_FLAGS": _xla_flags(),
        "compile flags": digest(repr(sorted(flags.items()))),
    }
