"""Run a whole segment in ATen."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from dynaxla.ir.plan import Cost, Graph, Node, Segment, Var, map_leaves
from dynaxla.runtime import aten
from dynaxla.runtime.aten import Slots, Step
from dynaxla.targets import HOST


def alone(segment: Segment, node: Node) -> Segment:
    """A segment of this one node."""
    used = node.symbols()
    return dataclasses.replace(
        segment,
        name=f"{segment.name} ({node.op.name})",
        inputs=list(dict.fromkeys(node.reads())),
        nodes=[node],
        outputs=list(node.results),
        symbols={name: segment.symbols[name] for name in sorted(used)},
        sizing=tuple(sorted(node.shape_symbols() | node.exact)),
        exact={name: segment.exact[name] for name in node.exact},
        donations=(),
        cost=Cost(),
    )


def _last_uses(segment: Segment) -> dict[Node, list[int]]:
    """For each node, the slots that can be emptied after it."""
    last: dict[Var, Node] = {}
    for node in segment.nodes:
        last.update((var, node) for var in node.reads() if var in last)
        last.update(dict.fromkeys(node.results, node))
    kept = set(segment.outputs)
    freed: dict[Node, list[int]] = {node: [] for node in segment.nodes}
    for var, node in last.items():
        if var not in kept:
            freed[node].append(var.index)
    return freed


def in_aten(segment: Segment, step_for: Callable[[Node], Step] | None = None) -> Step:
    """A step that fills the segment's outputs. `step_for` may run some nodes in its own way."""
    steps = [
        (step_for(node) if step_for else aten.step_for(node, segment.symbols), freed)
        for node, freed in _last_uses(segment).items()
    ]

    def run(slots: Slots) -> None:
        own = list(slots)
        for step, freed in steps:
            step(own)
            for index in freed:
                own[index] = None
        for var in segment.outputs:
            slots[var.index] = own[var.index]

    return run


def on_host(argument: Any) -> Any:
    if isinstance(argument, Graph):
        return dataclasses.replace(argument, nodes=list(map(node_on_host, argument.nodes)))
    if isinstance(argument, torch.Tensor):
        return argument.detach().to(HOST)
    return torch.device(HOST) if isinstance(argument, torch.device) else argument


def node_on_host(node: Node) -> Node:
    args, kwargs = map_leaves(on_host, (node.args, node.kwargs))
    return dataclasses.replace(node, args=args, kwargs=kwargs)


def raise_eagers_error(segment: Segment, slots: Slots) -> None:
    """Raise the first error that the segment's ops give, if they get that far.

    They run on the CPU, for ATen's own assert would end a GPU's context.
    """
    copies = list(slots)
    for var in segment.inputs:
        copies[var.index] = on_host(slots[var.index])
    # An op may have a kernel only for the GPU.
    with contextlib.suppress(NotImplementedError):
        in_aten(segment, lambda node: aten.step_for(node_on_host(node), segment.symbols))(copies)
