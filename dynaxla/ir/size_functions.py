"""The functions that may appear in an expression of sizes, and what others call them.

The keys of `FUNCTIONS` are part of the bundle format: an entry is never removed or changed.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SizeFunction:
    evaluate: Callable[..., Any]
    infix: str = ""
    in_sympy: tuple[str, ...] = ()
    """The classes in torch's expressions."""
    in_python: tuple[str, ...] = ()
    """Its other names, in lower case, as a function or as a node of Python's syntax tree."""


FUNCTIONS = {
    "add": SizeFunction(lambda *terms: sum(terms), "+", ("FloatAdd",)),
    "sub": SizeFunction(operator.sub, "-"),
    "neg": SizeFunction(operator.neg, in_python=("usub",)),
    "mul": SizeFunction(lambda *terms: math.prod(terms), "*", ("FloatMul",), ("mult",)),
    "floordiv": SizeFunction(operator.floordiv, "//", ("FloorDiv", "CleanDiv")),
    "mod": SizeFunction(operator.mod, "%", ("Mod", "PythonMod")),
    "float_floordiv": SizeFunction(operator.floordiv, "//", ("FloatFloorDiv",)),
    "float_mod": SizeFunction(operator.mod, "%", ("FloatMod",)),
    "max": SizeFunction(max, "", ("Max",), ("sym_max",)),
    "min": SizeFunction(min, "", ("Min",), ("sym_min",)),
    "abs": SizeFunction(abs, "", ("Abs",)),
    "truediv": SizeFunction(operator.truediv, "/", ("FloatTrueDiv", "IntTrueDiv"), ("div",)),
    "pow": SizeFunction(operator.pow, "", ("FloatPow", "PowByNatural")),
    "sqrt": SizeFunction(math.sqrt, "", ("OpaqueUnaryFn_sqrt",), ("sym_sqrt",)),
    "float": SizeFunction(float, "", ("ToFloat",), ("sym_float",)),
    "trunc": SizeFunction(math.trunc, "", ("TruncToInt",), ("int", "sym_int")),
    "floor": SizeFunction(math.floor, "", ("FloorToInt",)),
    "ceil": SizeFunction(math.ceil, "", ("CeilToInt",)),
    "round": SizeFunction(round, "", ("RoundToInt",)),
    "eq": SizeFunction(operator.eq, "=="),
    "ne": SizeFunction(operator.ne, "!=", in_python=("noteq",)),
    "lt": SizeFunction(operator.lt, "<"),
    "le": SizeFunction(operator.le, "<=", in_python=("lte",)),
    "gt": SizeFunction(operator.gt, ">"),
    "ge": SizeFunction(operator.ge, ">=", in_python=("gte",)),
    "and": SizeFunction(lambda *terms: all(terms), "and", in_python=("and_", "bitand", "sym_and")),
    "or": SizeFunction(lambda *terms: any(terms), "or", in_python=("or_", "bitor", "sym_or")),
    "not": SizeFunction(operator.not_, in_python=("not_", "sym_not")),
}

FROM_SYMPY = {other: name for name, f in FUNCTIONS.items() for other in f.in_sympy}
FROM_PYTHON = {other: name for name, f in FUNCTIONS.items() for other in (name, *f.in_python)}
