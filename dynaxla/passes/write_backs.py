"""Move the writes to a graph's inputs to its end, so that a graph that fails commits none."""

import dataclasses

import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir.plan import Node, Place, Plan, Var, map_leaves
from dynaxla.options import Options

aten = torch.ops.aten


def defer(plan: Plan, options: Options) -> None:
    if not options.functionalize:
        return
    graph = plan.graph
    roots = {var: var for var in graph.inputs}
    computed, writes = [], []
    written: dict[Var, Var] = {}
    for node in graph.nodes:
        if written:
            node.args = map_leaves(
                lambda a: written.get(a, a) if isinstance(a, Var) else a, node.args
            )
        if node.traits.view and node.args[0] in roots:
            roots.update(dict.fromkeys(node.results, roots[node.args[0]]))
        if (
            not node.traits.mutating
            or not isinstance(node.args[0], Var)
            or node.args[0] not in roots
        ):
            computed.append(node)
            continue
        node.place = Place.WRITE_BACK
        writes.append(node)
        if node.op.name == "aten.copy_.default":
            target, source = node.args[:2]
            if source in roots:
                # An earlier write-back may change the input that this one reads.
                source = _snapshot(plan, source, computed)
                node.args = (target, source)
            written.update(dict.fromkeys(node.results, source))
    graph.nodes = computed + writes


def _snapshot(plan: Plan, var: Var, nodes: list[Node]) -> Var:
    type_ = var.type and dataclasses.replace(var.tensor, strides=None, offset=0, dense=True)
    copy = plan.new_var(type_)
    nodes.append(Node(operator_of(aten.clone.default), [var], {}, [copy]))
    return copy
