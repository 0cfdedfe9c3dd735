"""Sort each segment's symbols: padded sizes, exact sizes, and plain operands."""

from dynaxla.ir.plan import Node, Plan
from dynaxla.options import Options


def reason_for_exact(node: Node) -> str:
    return f"{node.describe()} has no padding rule for it"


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
