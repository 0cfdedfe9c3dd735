"""Make Dynamo trace draws from Python's `random` as the numbers that they are.

It takes a draw for a float32 tensor, which rounds it and promotes like a tensor. And it replays a
`random.Random` from the state that it had when it was traced.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
from torch._dynamo.exc import UnspecializeRestartAnalysis, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import RandomValueSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.misc import RandomClassVariable, RandomVariable
from torch._dynamo.variables.user_defined import call_random_fn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dynaxla.compat.trace_time import value_at

_wrap_as_tensor = VariableBuilder.wrap_unspecialized_primitive
_call_method = RandomVariable.call_method
_make_generator = RandomClassVariable.call_function


def _wrap_as_number(builder: Any, value: Any) -> Any:
    """The draw enters the graph as a tensor of full precision, and is read from there."""
    tensor = _wrap_as_tensor(builder, np.float64(value) if isinstance(value, float) else value)
    output = builder.tx.output
    # The user's own `item` calls are still governed by Dynamo's setting.
    env = output.shape_env
    env.settings = dataclasses.replace(env.settings, allow_scalar_outputs=True)
    item = output.create_proxy("call_method", "item", (tensor.as_proxy(),), {})
    return wrap_fx_proxy(builder.tx, item)


def _break_graph(
    call: str, why: str = "It would repeat the result that it had when traced."
) -> None:
    unimplemented(
        gb_type=f"Python's random: {call}",
        context=call,
        explanation=why,
        hints=["Make this call outside the compiled function."],
    )


def _call_generator(generator: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "seed" and not (args or kwargs):
        _break_graph("seed()")
    is_seeded = generator.source is None or tx.output.side_effects.is_modified(generator)
    if is_seeded or name in ("seed", "setstate"):
        return _call_method(generator, tx, name, args, kwargs)
    if name not in ("random", "randint", "randrange", "uniform"):
        _break_graph(f"{name}()")
    # The example is drawn from Dynamo's copy, and each call's value from the generator itself.
    install_guard(generator.source.make_guard(GuardBuilder.ID_MATCH))
    draw = getattr(generator.random, name)
    number = call_random_fn(tx, draw, args, kwargs)
    real = getattr(value_at(tx, generator.source), name)
    tx.output.random_calls[-1] = real, *tx.output.random_calls[-1][1:]
    return number


def _new_generator(kind: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not args:
        _break_graph("random.Random()")
    return _make_generator(kind, tx, args, kwargs)


def _needs_a_value(error: Any) -> bool:
    return isinstance(getattr(error, "inner_exception", error), GuardOnDataDependentSymNode)


@contextlib.contextmanager
def as_in_python() -> Iterator[None]:
    """If tracing needs a draw's value, as to index a list, it starts over and breaks at draws."""
    breaks_at_draws, step = False, InstructionTranslator.step

    def wrap(builder: Any, value: Any) -> Any:
        if not isinstance(builder.source, RandomValueSource):
            return _wrap_as_tensor(builder, value)
        if breaks_at_draws:
            _break_graph("a draw", "Its value decides what is traced.")
        return _wrap_as_number(builder, value)

    def step_or_restart(tracer: Any) -> Any:
        nonlocal breaks_at_draws
        try:
            return step(tracer)
        except Exception as error:
            if tracer.output.random_calls and _needs_a_value(error) and not breaks_at_draws:
                breaks_at_draws = True
                raise UnspecializeRestartAnalysis from error
            raise

    with (
        patch.object(VariableBuilder, "wrap_unspecialized_primitive", wrap),
        patch.object(InstructionTranslator, "step", step_or_restart),
        patch.object(RandomVariable, "call_method", _call_generator),
        patch.object(RandomClassVariable, "call_function", _new_generator),
    ):
        yield
