"""Have Dynamo trace other functions in place of the steps of `torch.optim`, for dynaxla alone.

The substitutes are only ever traced, and other backends get what they had before: torch's own
function, or a graph break for one with ``fused=True``.
"""

import contextlib
import importlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.eval_frame import TorchPatcher
from torch._dynamo.symbolic_convert import InstructionTranslator

from dynaxla.compat.frame_hooks import is_for_dynaxla

Step = Callable[..., None]


@torch.compiler.assume_constant_result
def _compiles_for_dynaxla() -> bool:
    return is_for_dynaxla(InstructionTranslator.current_tx())


def _substitute(original: Step, ours: Step, is_fused: bool) -> Step:
    # Dynamo knows a function by its identity, and would substitute `original` again.
    theirs = types.FunctionType(
        original.__code__, original.__globals__, closure=original.__closure__
    )
    theirs.__defaults__, theirs.__kwdefaults__ = original.__defaults__, original.__kwdefaults__

    def traced(*args: Any, **kwargs: Any) -> None:
        if _compiles_for_dynaxla() and not kwargs.get("differentiable"):
            ours(theirs, *args, **kwargs)
        elif is_fused:
            torch._dynamo.graph_break()
        else:
            theirs(*args, **kwargs)

    return traced


def substitute_steps(steps: Mapping[tuple[str, str], Step]) -> None:
    """By optimizer and variant. Each step gets torch's own, and then the arguments of that."""
    # This is what keeps the fused steps out of graphs. Dynamo would run it in a moment anyway.
    TorchPatcher.patch()
    for (name, variant), ours in steps.items():
        original = getattr(importlib.import_module(f"torch.optim.{name}"), f"_{variant}_{name}")
        # Someone else's substitute stands.
        with contextlib.suppress(ValueError):
            register = torch.compiler.substitute_in_graph(original, skip_signature_check=True)
            register(_substitute(original, ours, variant == "fused"))
