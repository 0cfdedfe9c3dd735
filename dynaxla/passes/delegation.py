"""Give ATen the large ops that it runs much faster than XLA, where that is allowed."""

from dynaxla import targets
from dynaxla.ir.plan import Place, Plan
from dynaxla.options import Options


def delegate(plan: Plan, options: Options) -> None:
    # Another target's executables do not share memory with ATen.
    if options.fallback == "error" or plan.target:
        return
    # `row_writes` keeps these ops only to check their indices; XLA never computes their results.
    checks = {var for node in plan.graph.nodes if node.mutates for var in node.after}
    for node in plan.graph.nodes:
        if node.place is not Place.XLA or node.seed or not set(node.results) - checks:
            continue
        if targets.for_node(plan, node).is_faster_in_aten(node, plan):
            node.place, node.reason = Place.DELEGATED, "that is much faster at this size"
            node.exact = frozenset()
