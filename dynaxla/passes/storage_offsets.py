"""Keep an explicit storage offset right when an input's own offset changes.

Dynamo does not guard storage offsets. A rule sees an input at the offset that it was traced
with, so an offset into the same storage must shift by the difference.
"""

import operator
from typing import Any

import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var
from dynaxla.options import Options


def follow_inputs(plan: Plan, options: Options) -> None:
    origins = {var: var for var in plan.graph.inputs if isinstance(var.type, TensorType)}
    nodes: list[Node] = []

    def host(function: Any, *args: Any) -> Var:
        result = plan.new_var(int)
        nodes.append(Node(operator_of(function), args, {}, [result], place=Place.HOST))
        return result

    for node in plan.graph.nodes:
        base = node.args[0] if node.args and isinstance(node.args[0], Var) else None
        if base in origins and node.op.is_builtin and node.traits.keeps_storage_layout:
            origin = origins[base]
            in_xla = node.place in (Place.XLA, Place.VIEW)
            if node.traits.addresses_storage and (in_xla or base is not origin):
                *others, offset = node.op.bind(node.args, node.kwargs).values()
                if offset is not None:
                    actual = host(torch.ops.aten.sym_storage_offset.default, origin)
                    shift = host(operator.sub, origin.tensor.offset, actual)
                    node.args, node.kwargs = [*others, host(operator.add, offset, shift)], {}
                    node.exact &= node.symbols()
            if node.place is Place.XLA or (node.place is Place.VIEW and base is not origin):
                origins.update(dict.fromkeys(node.results, origin))
        nodes.append(node)
    plan.graph.nodes = nodes
