"""Sizes and conditions as JSON: a number, the name of a size, or ``[function, *arguments]``."""

import math
from collections.abc import Mapping
from typing import Any

from dynaxla.ir.size_functions import FUNCTIONS

Expression = Any


def encode_floats(item: Any) -> Any:
    """A document with ``{"float": "inf"}`` and the like for the floats that JSON lacks."""
    if isinstance(item, dict):
        return {key: encode_floats(part) for key, part in item.items()}
    if isinstance(item, list):
        return list(map(encode_floats, item))
    return {"float": str(item)} if isinstance(item, float) and not math.isfinite(item) else item


def constant(item: Any) -> Any:
    return float(item["float"]) if isinstance(item, dict) else item


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, list):
        function, *arguments = expression
        return FUNCTIONS[function].evaluate(*(evaluate(argument, sizes) for argument in arguments))
    return sizes[expression] if isinstance(expression, str) else constant(expression)


def holds(condition: Expression, sizes: Mapping[str, int]) -> bool:
    """False also where it has no value, as when a size makes a divisor zero."""
    try:
        return bool(evaluate(condition, sizes))
    except (ArithmeticError, ValueError):
        return False


def names_in(expression: Expression) -> set[str]:
    if isinstance(expression, list):
        return set().union(*map(names_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def solve(expression: Expression, value: int) -> dict[str, int]:
    """The size that an axis of this length stands for, if it is ``a * size + b``."""
    names = names_in(expression)
    if len(names) != 1:
        return {}
    [name] = names
    at_0, at_1, at_2 = (evaluate(expression, {name: size}) for size in range(3))
    return {name: (value - at_0) // (at_1 - at_0)} if at_2 - at_1 == at_1 - at_0 > 0 else {}


def show(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, list):
        return str(constant(expression))
    function, *arguments = expression
    if not (infix := FUNCTIONS[function].infix):
        return f"{function}({', '.join(map(show, arguments))})"
    text = f" {infix} ".join(show(argument, nested=True) for argument in arguments)
    return f"({text})" if nested else text
