"""Get eager's error for a bad index on a GPU, where ATen's own assert would end the context."""

import dataclasses
from typing import Any

import torch

from dynaxla.ir.plan import Graph, Node, Segment, map_leaves
from dynaxla.runtime import aten
from dynaxla.runtime.aten import Slots
from dynaxla.targets import HOST


def _on_host(argument: Any) -> Any:
    if isinstance(argument, Graph):
        return dataclasses.replace(argument, nodes=list(map(_node_on_host, argument.nodes)))
    if isinstance(argument, torch.Tensor):
        return argument.detach().to(HOST)
    return torch.device(HOST) if isinstance(argument, torch.device) else argument


def _node_on_host(node: Node) -> Node:
    args, kwargs = map_leaves(_on_host, (node.args, node.kwargs))
    return dataclasses.replace(node, args=args, kwargs=kwargs)


def replay_on_host(segment: Segment, slots: Slots) -> None:
    """Raises the first error that the segment's ops give on CPU copies, if they get that far."""
    copies = list(slots)
    for var in segment.inputs:
        copies[var.index] = _on_host(slots[var.index])
    for node in segment.nodes:
        try:
            aten.step_for(_node_on_host(node), segment.symbols)(copies)
        except NotImplementedError:
            # The op has a kernel only for the GPU.
            return
