"""What tracing has assumed of sizes, to be stored with a plan and required of whoever gets it.

torch's cache stores guards too, but they do not suffice. It joins them with ``and`` and without
parentheses, so a guard that holds an ``or`` cancels all those before it. And it leaves out a guard
on a symbol that is no input of the graph, or that was later found equal to something else.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch._guards import TracingContext


def current_env() -> Any:
    """The ShapeEnv of the frame being compiled; None if Dynamo is not compiling one."""
    return getattr(getattr(TracingContext.try_get(), "fake_mode", None), "shape_env", None)


def _all_known(env: Any) -> Iterator[Any]:
    yield from (guard.expr for guard in env.guards)
    yield from (sympy.Eq(*pair, evaluate=False) for pair in env.replacements.items())
    yield from (sympy.Eq(remainder, 0, evaluate=False) for remainder in env.divisible)
    for symbol, span in env.var_to_range.items():
        if isinstance(span.lower, sympy.Integer):
            yield sympy.Ge(symbol, span.lower, evaluate=False)
        if isinstance(span.upper, sympy.Integer):
            yield sympy.Le(symbol, span.upper, evaluate=False)


def _integer_hints(env: Any) -> dict[Any, Any]:
    hints = env.backed_var_to_val.items()
    return {symbol: hint for symbol, hint in hints if isinstance(hint, sympy.Integer)}


def made_in(env: Any) -> list[Any]:
    """The conditions on the sizes and ints of a call. Those on data are asserts in the plan."""
    given = _integer_hints(env).keys()
    return [known for known in dict.fromkeys(_all_known(env)) if known.free_symbols <= given]


def of_current_graph() -> Callable[[Mapping[str, int]], bool]:
    env = current_env()
    return as_test(made_in(env), dict(env.replacements)) if env else as_test([], {})


def as_test(
    conditions: Sequence[Any], replacements: Mapping[Any, Any]
) -> Callable[[Mapping[str, int]], bool]:
    """A condition on a symbol that is given no value passes."""

    @functools.cache
    def compiled() -> list[tuple[frozenset[str], Any]]:
        from torch.utils._sympy.printers import PythonPrinter

        canonical = (condition.xreplace(replacements) for condition in conditions)
        return [
            (frozenset(map(str, c.free_symbols)), compile(PythonPrinter().doprint(c), "", "eval"))
            for c in dict.fromkeys(canonical)
        ]

    def accepts(values: Mapping[str, int]) -> bool:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        scope = {**SYMPY_INTERP, **values}
        try:
            return all(eval(code, scope) for names, code in compiled() if names <= values.keys())
        except (ArithmeticError, NameError, ValueError):
            return False

    return accepts


def _holds(condition: Any, hints: Mapping[Any, Any]) -> bool:
    try:
        return condition.xreplace(hints).doit() is sympy.true
    except ZeroDivisionError:
        return False


def adopt(env: Any, conditions: Sequence[Any]) -> bool:
    """If all hold for the call being traced, have Dynamo guard on them. Otherwise add none."""
    known, hints = set(_all_known(env)), _integer_hints(env)
    new = [condition for condition in conditions if condition not in known]
    if not all(_holds(condition, hints) for condition in new):
        return False
    return all(env.evaluate_expr(condition) for condition in new)
