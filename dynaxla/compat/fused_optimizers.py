"""Let Dynamo trace the step of a ``fused=True`` optimizer when it compiles for dynaxla.

Dynamo keeps those steps out of every graph, in favour of torch's own kernels. The substitutes
registered here are only ever traced; for another backend they break the graph, as before.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import TorchPatcher, innermost_fn


@torch.compiler.assume_constant_result
def _compiles_for_dynaxla() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = innermost_fn(InstructionTranslator.current_tx().output.compiler_fn)  # type: ignore[arg-type]
    return "dynaxla" in (getattr(backend, name, "") for name in ("compiler_name", "_compiler_name"))


def _substitute(step: Callable[..., None]) -> Callable[..., None]:
    """`step` is torch's plain one, which XLA fuses by itself."""

    def traced(parameters: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        # Only the fused kernel unscales gradients, and computes in the precision that other
        # dtypes need.
        is_scaled = kwargs["grad_scale"] is not None or kwargs["found_inf"] is not None
        has_others = any(x.dtype != torch.float32 for x in parameters)
        if is_scaled or has_others or not _compiles_for_dynaxla():
            torch._dynamo.graph_break()
        step(parameters, *args, **kwargs)

    return traced


def allow_in_graphs() -> None:
    # This is what disables them. Dynamo would run it in a moment in any case.
    TorchPatcher.patch()
    for name in ("adam", "sgd", "adagrad"):
        module = importlib.import_module(f"torch.optim.{name}")
        disabled = getattr(module, f"_fused_{name}")
        # Someone else's substitute stands.
        with contextlib.suppress(ValueError):
            register = torch.compiler.substitute_in_graph(disabled, skip_signature_check=True)
            register(_substitute(getattr(module, f"_single_tensor_{name}")))
