"""What a function's code can read, as far as its bytecode tells."""

import dis
import functools
import types
from typing import NamedTuple

# Each of these can read an attribute whose name the code does not spell out.
REFLECTION = frozenset(
    {"vars", "__dict__", "__getattribute__", "getmembers", "attrgetter", "methodcaller", "eval"}
    | {"asdict", "astuple", "_get_kwargs", "model_dump"}
)
_CALLS = ("PRECALL", "CALL")


class Reads(NamedTuple):
    names: tuple[str, ...]
    """The globals, attributes and modules that it spells out."""
    strings: tuple[str, ...]
    imports: tuple[str, ...]
    reflected: tuple[str, ...]
    """The globals of which it may read any attribute. An empty name stands for any object."""


def _lookup(arguments: list[dis.Instruction]) -> Reads:
    """For a call of `getattr`, given the instructions that follow that name."""
    subject, *rest = (op for op in arguments if op.opname not in ("LOAD_ATTR", "PUSH_NULL"))
    is_simple = subject.opname.startswith("LOAD_") and len(rest) > 2
    if is_simple and rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str):
        has_default = rest[1].opname.startswith("LOAD_")
        if rest[1 + has_default].opname in _CALLS:
            return Reads((rest[0].argval,), (), (), ())
    return Reads((), (), (), (subject.argval if subject.opname == "LOAD_GLOBAL" else "",))


@functools.lru_cache(maxsize=4096)
def reads(code: types.CodeType) -> Reads:
    """Those of the functions defined inside it too."""
    ops = list(dis.get_instructions(code))
    named = [op for op in ops if op.opcode in dis.hasname and not op.opname.startswith("STORE")]
    names = tuple(op.argval for op in named)
    reflects = not REFLECTION.isdisjoint(names) or any(op.opname == "MATCH_CLASS" for op in ops)
    strings = tuple(constant for constant in code.co_consts if isinstance(constant, str))
    imports = tuple(op.argval for op in named if op.opname == "IMPORT_NAME")
    parts = [Reads(names, strings, imports, ("",) * reflects)]
    parts += [reads(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)]
    for at, op in enumerate(ops):
        if op.opname == "LOAD_GLOBAL" and op.argval in ("getattr", "hasattr"):
            parts.append(_lookup(ops[at + 1 :]))
    return Reads(*(tuple(dict.fromkeys(sum(field, ()))) for field in zip(*parts, strict=True)))
