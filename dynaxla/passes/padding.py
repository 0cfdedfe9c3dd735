"""Sort each segment's symbols: padded sizes, exact sizes, and plain operands."""

import dataclasses

from dynaxla.ir.plan import Node, Plan, Segment
from dynaxla.lowering.segment import StaysExact
from dynaxla.options import Options


def reason_for_exact(node: Node) -> str:
    return f"{node.describe()} has no padding rule for it"


def with_exact(segment: Segment, needed: StaysExact) -> Segment:
    """A copy, for when a rule asks something at a real capacity that its trial did not."""
    exact = {**segment.exact, **dict.fromkeys(needed.symbols, reason_for_exact(needed.node))}
    sizing = tuple(sorted({*segment.sizing, *needed.symbols}))
    return dataclasses.replace(segment, exact=exact, sizing=sizing)


def find_exact_symbols(plan: Plan, options: Options) -> None:
    for segment in plan.segments:
        in_shapes: set[str] = set()
        used: set[str] = set()
        for node in segment.nodes:
            in_shapes |= node.shape_symbols()
            used |= node.symbols()
            for name in sorted(node.exact):
                segment.exact.setdefault(name, reason_for_exact(node))
        segment.symbols = {name: plan.symbols[name] for name in sorted(used)}
        segment.sizing = tuple(sorted(in_shapes | segment.exact.keys()))
