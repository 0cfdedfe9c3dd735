"""The private parts of an ExportedProgram."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.utils import _pytree as pytree

TreeSpec = pytree.TreeSpec
tree_map_only = pytree.tree_map_only


def uncompiled(model: Any) -> Any:
    """The module behind what `torch.compile` returned."""
    return getattr(model, "_orig_mod", model)


def children(spec: TreeSpec) -> list[TreeSpec]:
    return [spec.child(position) for position in range(spec.num_children)]


def composite_decompositions(keep: Container[str]) -> dict[Any, Callable[..., Any]]:
    """What AOTAutograd splits without being asked, such as `linear`, and export would keep."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return {
        op: function
        for op, function in torch.export.default_decompositions().items()
        if op.has_kernel_for_dispatch_key(key) and str(op) not in keep
    }


def guard_sources(program: ExportedProgram) -> Sequence[str]:
    """What tracing assumed of the sizes, as Python, such as ``L['x'].size()[0] % 2 == 0``."""
    return program._guards_code


def lowest_sizes(program: ExportedProgram) -> dict[str, int]:
    """By symbol. Tracing assumes two or more, and torch then lets a smaller size through."""
    lowest = {str(symbol): span.lower for symbol, span in program.range_constraints.items()}
    return {name: int(size) if size > 2 else 1 for name, size in lowest.items()}


def without_effect_tokens(program: Any) -> Any:
    """With plain calls of the ops that have an effect, such as linalg's error checks."""
    return _remove_effect_tokens(program) if program.graph_signature.input_tokens else program
