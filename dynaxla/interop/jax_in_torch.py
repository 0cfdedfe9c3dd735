"""`from_jax`. Dynamo traces this code, except what is disabled or given to `while_tracing`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dynaxla.compat import trace_time
from dynaxla.compat.fakes import is_fake
from dynaxla.interop import call_op, captures, functions, trees
from dynaxla.interop.tracing import ArrayType
from dynaxla.portable.modules import label_of


class _Held:
    """Keeps Dynamo from looking into the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, np.ndarray))


def _split(args: Any, kwargs: Any) -> tuple[trees.Skeleton, list[torch.Tensor], list[Any]]:
    skeleton, arrays, constants = trees.split((args, kwargs), _is_operand)
    operands = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arrays]
    return skeleton, operands, constants


def _bind_and_guard(held: Any, skeleton: trees.Skeleton, constants: list[Any]) -> str:
    """The function's name in the graph. Empty if tracing it now would see outdated values."""
    function = held.function if isinstance(held, _Held) else held
    if captures.is_about_to_change((function, constants)):
        return ""
    bound = functions.bind(function, skeleton, constants)
    trace_time.add_guard(
        lambda: functions.bind(function, skeleton, constants) is bound,
        f"the JAX function {bound.label} is unchanged, as is all that it reads",
    )
    return bound.name


def _guard_results() -> Any:
    """Guard the result sizes of the call just traced, and return how the results nest."""
    prediction = call_op.latest.prediction
    if sizes := list(prediction.symbols.values()):
        text = (
            f"the results of the JAX function {prediction.function.label} have the sizes foreseen"
        )
        trace_time.add_size_guard(sizes, prediction.holds, text)
    return prediction.structure


def _call_in_graph(held: Any, args: Any, kwargs: Any) -> Any:
    skeleton, operands, constants = _split(args, kwargs)
    name = trace_time.while_tracing(_bind_and_guard, held, skeleton, constants)
    if not name:
        return _call_now(held, args, kwargs)
    results = torch.ops.dynaxla.from_jax.default(operands, name)
    skeleton, others = trace_time.while_tracing(_guard_results)
    return trees.join(skeleton, iter(results), iter(others))


@torch.compiler.disable(reason="the compiled code has changed a value that the JAX function reads")
def _call_now(held: Any, args: Any, kwargs: Any) -> Any:
    skeleton, operands, constants = _split(args, kwargs)
    symbolic = torch.SymInt, torch.SymFloat, torch.SymBool
    constants = [guard_scalar(x) if isinstance(x, symbolic) else x for x in constants]
    bound = functions.bind(held.function if isinstance(held, _Held) else held, skeleton, constants)
    results = call_op.call(bound.name, *operands)
    is_traced = any(map(is_fake, results))
    types = tuple(map(ArrayType.of, operands))
    skeleton, others = (call_op.latest.prediction if is_traced else bound.trace(types)).structure
    return trees.join(skeleton, iter(results), iter(others))


def _caller(held: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _call_in_graph(held, args, kwargs)
        return _call_now(held, args, kwargs)

    return call


@torch.compiler.disable
def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"from_jax takes a function, not {type(function).__name__}")
    call = functools.update_wrapper(_caller(_Held(function)), function, updated=())
    # Dynamo counts recompilations by code object, and names a graph after its code.
    label = label_of(function)
    call.__code__ = call.__code__.replace(co_name=label, co_qualname=label)  # type: ignore[attr-defined]
    return call


def from_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a JAX function a differentiable torch function.

    It takes and returns tensors, nested in tuples, lists, dicts and dataclasses. Any other
    argument is static. Under ``backend="dynaxla"`` it becomes part of the graph's executable.
    """
    return _caller(function) if torch.compiler.is_dynamo_compiling() else _wrap(function)
