"""The state of torch objects that a JAX function reads while it is traced."""

import hashlib
from collections.abc import Container
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._python_dispatch import _disable_current_modes

_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"}

on_real_tensors = _disable_current_modes
"""Lets code read a tensor's values, although torch is tracing with fake ones."""


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return own | module._modules | module._parameters | module._buffers


def digest(tensor: torch.Tensor) -> Any:
    """None if it has no values to read."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return None
    try:
        with on_real_tensors():
            plain = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            data = plain.reshape(-1).view(torch.uint8).numpy()
    except (RuntimeError, TypeError):
        return None
    return tensor.dtype, tensor.shape, hashlib.sha256(data.data).digest()


def has_pending_write(ids: Container[int], names: Container[str], any_name: bool) -> bool:
    """Whether the code that Dynamo has traced so far writes to one of these objects or names.

    Dynamo makes such a write only once the graph has run.
    """
    effects = InstructionTranslator.current_tx().output.side_effects
    for identity, variable in effects.id_to_variable.items():
        written = effects.store_attr_mutations.get(variable, ())
        is_named = any(name in names or name == "cell_contents" for name in written)
        if identity not in ids:
            if is_named and isinstance(variable, variables.NewGlobalVariable):
                return True
        elif (is_named or any_name) if written else effects.is_modified(variable):
            return True
    return False


def written_inputs() -> list[torch.Tensor]:
    """The real tensors that the code which Dynamo has traced so far writes in place."""
    tracer = InstructionTranslator.current_tx().output.root_tracer
    inputs = [node.meta for node in tracer.graph.find_nodes(op="placeholder")]
    tensors = [meta for meta in inputs if isinstance(meta.get("example_value"), torch.Tensor)]
    return [
        meta["grapharg"].example
        for meta, version in zip(tensors, tracer._input_versions_at_beginning, strict=False)
        if meta["example_value"]._version != version
    ]
