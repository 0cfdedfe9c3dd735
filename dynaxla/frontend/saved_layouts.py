"""Hand a convnet's activations from forward to backward with their channels last.

Both passes compute in that order, so with its traced strides each activation would be transposed
twice. The copies that this adds to the graphs cost nothing in XLA; they only say how it is stored.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from dynaxla.compat import symbolic
from dynaxla.compat.operators import aten
from dynaxla.frontend.shape_corrections import CHANNELS_LAST
from dynaxla.ir import layout
from dynaxla.ir.traced_types import is_strided


def _rank(node: fx.Node) -> int:
    value = node.meta.get("val")
    first: Any = value[0] if isinstance(value, list | tuple) and value else value
    return first.ndim if is_strided(first) else 0


def _near_convolutions(graph: fx.Graph) -> set[fx.Node]:
    """Their results, and what is computed from those without rearranging it."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        follows = any(x in found and _rank(x) == _rank(node) for x in node.all_input_nodes)
        is_view = getattr(node.target, "is_view", False)
        is_near = follows or node.target is aten.convolution.default
        if is_near and not is_view and _rank(node) in CHANNELS_LAST:
            found.add(node)
    return found


def _is_contiguous(value: torch.Tensor) -> bool:
    """This adds no guard."""

    def equal(a: Any, b: Any) -> bool:
        return statically_known_true(a == b)

    starts_storage = not free_unbacked_symbols(value) and equal(value.storage_offset(), 0)
    return starts_storage and layout.is_dense(value.shape, value.stride(), equal=equal)


def _copy_of(node: fx.Node, memory_format: torch.memory_format) -> fx.Node:
    copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": memory_format})
    copy.meta = dict(node.meta)
    return copy


def keep_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, returned: int) -> None:
    """The first `returned` outputs of `forward` are the user's, and the rest are saved."""
    output = forward.graph.output_node()
    outputs: Any = output.args[0]
    results = list(outputs)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    candidates = _near_convolutions(forward.graph).difference(results[:returned])
    for position, saved in enumerate(results):
        if saved in candidates and saved.name in received and _is_contiguous(saved.meta["val"]):
            with forward.graph.inserting_before(output):
                results[position] = stored = _copy_of(saved, CHANNELS_LAST[_rank(saved)])
            argument = received[saved.name]
            with backward.graph.inserting_before(start):
                restored = _copy_of(argument, torch.contiguous_format)
            argument.replace_all_uses_with(restored, lambda user, own=restored: user is not own)
            # torch pairs what is saved with what is received by their names.
            stored.name, saved.name = saved.name, stored.name
            value = symbolic.trace_again(stored.target, stored.args, stored.kwargs)
            stored.meta["val"] = argument.meta["val"] = value
    output.args = (type(outputs)(results),)
    forward.recompile()
    backward.recompile()
