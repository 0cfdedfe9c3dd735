"""Run a segment in ATen while XLA compiles it."""

import dataclasses
from collections.abc import Callable

from dynaxla.ir.plan import Cost, Node, Segment, Var
from dynaxla.runtime import aten, seeded
from dynaxla.runtime.aten import Slots, Step


def _alone(segment: Segment, node: Node) -> Segment:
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


class StandIn:
    """Its random draws are XLA's, so that they do not depend on when a compilation ends.

    `on_xla` gives the step for a draw that ATen cannot repeat bit for bit. That one op is quick to
    compile.
    """

    def __init__(self, segment: Segment, on_xla: Callable[[Segment], Step]) -> None:
        def step_for(node: Node) -> Step:
            if node.seed is not None and not seeded.draws_as_xla(node):
                return on_xla(_alone(segment, node))
            return aten.step_for(node, segment.symbols)

        self._steps = [(step_for(node), freed) for node, freed in _last_uses(segment).items()]
        self._outputs = [var.index for var in segment.outputs]

    def __call__(self, slots: Slots) -> None:
        own = list(slots)
        for step, freed in self._steps:
            step(own)
            for index in freed:
                own[index] = None
        for index in self._outputs:
            slots[index] = own[index]
