"""torch's symbolic numbers."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

check = torch._check
check_index = torch._check_index


@dataclass(frozen=True)
class SymbolFacts:
    """A number that equals ``scale * symbol + shift``, and what is known of that symbol."""

    name: str
    scale: int
    shift: int
    lower: float
    upper: float
    hint: int | None
    """Its value when traced; None if it is unbacked."""


def expression_of(number: torch.SymInt) -> sympy.Expr | None:
    """None for the ragged size of a nested tensor."""
    return getattr(number.node, "expr", None)


def _limit(bound: Any, infinite: float) -> float:
    return int(bound) if isinstance(bound, sympy.Integer) else infinite


def sample(number: int | torch.SymInt) -> int:
    """Its value in the call being traced, taking 2 for what depends on data. This adds no guard."""
    if isinstance(number, int):
        return number
    expression, hints = number.node.expr, number.node.shape_env.backed_var_to_val
    return int(
        expression.xreplace({s: hints.get(s, sympy.Integer(2)) for s in expression.free_symbols})
    )


def symbol_facts(number: Any) -> SymbolFacts | None:
    """The symbol whose value can be read off `number`, if there is one."""
    if not isinstance(number, torch.SymInt) or not hasattr(number.node, "expr"):
        return None
    shift, term = number.node.expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if not (symbol.is_Symbol and symbol.is_integer and scale.is_Integer and shift.is_Integer):
        return None
    env = number.node.shape_env
    span = env.var_to_range.get(symbol)
    lower = _limit(span and span.lower, -math.inf)
    upper = _limit(span and span.upper, math.inf)
    hint = None if env.is_unbacked_symint(symbol) else env.backed_var_to_val.get(symbol)
    if hint is not None:
        if not isinstance(hint, sympy.Integer):
            return None  # The ragged size of a nested tensor.
        hint = int(hint)
    return SymbolFacts(symbol.name, int(scale), int(shift), lower, upper, hint)


def sizes_have_changed() -> bool:
    """Whether the graph being compiled owes its symbols to automatic dynamic shapes."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    retraced = compile_id is not None and bool(compile_id.frame_compile_id)
    return retraced and torch._dynamo.config.assume_static_by_default


def trace_again(function: Any, args: Any, kwargs: Any) -> Any:
    """The fake result of calling `function` on the traced values of FX arguments."""
    args, kwargs = torch.fx.map_arg((args, kwargs), lambda operand: operand.meta["val"])
    mode = torch._guards.detect_fake_mode((args, kwargs)) or FakeTensorMode(shape_env=ShapeEnv())
    env = mode.shape_env
    assert env is not None
    with mode, env.suppress_guards(), env.ignore_fresh_unbacked_symbols():
        return function(*args, **kwargs)
