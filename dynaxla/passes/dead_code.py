"""Drop nodes whose results nothing uses."""

import operator
from collections.abc import Callable

from dynaxla.ir.plan import Graph, Node, Plan, Var, leaves
from dynaxla.options import Options


def _is_removable(node: Node) -> bool:
    if not node.results or node.traits.mutating or node.traits.random:
        return False
    if node.op.function in (operator.lshift, operator.rshift) and isinstance(node.args[1], Var):
        # A negative count raises, unlike the power of two that stands for the shift in a size.
        return False
    if node.op.is_python:
        return node.results[0].type in (int, float, bool)
    return node.op.is_builtin


def _sweep(graph: Graph, used: set[Var], needs: Callable[[Node], list[Var]]) -> None:
    kept = []
    for node in reversed(graph.nodes):
        if not _is_removable(node) or used.intersection(node.results):
            for body in node.subgraphs():
                _sweep(body, {v for v in leaves(body.outputs) if isinstance(v, Var)}, Node.reads)
            used.update(needs(node))
            kept.append(node)
    graph.nodes = kept[::-1]


def remove(plan: Plan, options: Options) -> None:
    _sweep(plan.graph, set(plan.output_vars()), plan.needs)
