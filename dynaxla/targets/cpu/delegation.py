"""Large ops on which XLA:CPU stays far behind ATen, whatever form we give them.

Leaving a segment loses fusion, and costs about a pass over the op's operands. So an op is listed
only where `make bench ARGS="ops op-db"` finds it over twice as slow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dynaxla.ir import sizes
from dynaxla.ir.plan import Node

Condition = Callable[[dict[str, Any], Sequence[Node]], bool]
"""On the op's arguments by name, and the nodes of its graph."""

# Below this many elements, the op takes less than the call of another segment.
_LARGE = 2**18
_CONVOLUTIONS = ("aten.convolution", "aten.convolution_backward")
_SLOW: dict[str, Condition] = {}


def _delegate(names: str, when: Condition = lambda arguments, graph: True) -> None:
    _SLOW.update({f"aten.{name}": when for name in names.split()})


def is_faster_in_aten(node: Node, elements: int, graph: Sequence[Node]) -> bool:
    condition = _SLOW.get(node.op.packet) if elements >= _LARGE else None
    return condition is not None and condition(node.op.bind(node.args, node.kwargs), graph)


def _count_convolutions(graph: Sequence[Node]) -> int:
    return sum(node.op.packet in _CONVOLUTIONS for node in graph)


def _is_slow_convolution(arguments: dict[str, Any], graph: Sequence[Node]) -> bool:
    kernel = arguments["weight"].tensor
    if kernel.dtype not in (torch.float32, torch.float64):
        # Without instructions for them, ATen's narrow convolutions are the slower ones.
        return False
    if len(kernel.shape) == 5:
        return True
    # In a chain of convolutions these make up for it: they fuse, and keep their channels last.
    is_grouped = not isinstance(arguments["groups"], int) or arguments["groups"] > 1
    is_depthwise_forward = sizes.same(kernel.shape[1], 1) and "grad_output" not in arguments
    is_slow = kernel.dtype is torch.float64 or (is_grouped and not is_depthwise_forward)
    return is_slow and _count_convolutions(graph) == 1


def _is_on_last_axis(arguments: dict[str, Any], graph: Sequence[Node]) -> bool:
    return arguments["dim"] in (-1, len(arguments["self"].tensor.shape) - 1)


_delegate("convolution convolution_backward", _is_slow_convolution)
_delegate("reflection_pad2d replication_pad2d", lambda _, graph: not _count_convolutions(graph))
# XLA runs these on one thread, element by element.
_delegate("cumsum cumprod", _is_on_last_axis)
_delegate("cummax cummin scatter_add topk _embedding_bag _embedding_bag_forward_only")
