"""Split an op whose size depends on data: count in XLA, read the count, then use it as a size."""

import dataclasses
import operator

import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var
from dynaxla.options import Options

aten = torch.ops.aten

# For each op: what counts the rows of its result, and its form that is told the count.
_FORMS = {
    "aten.nonzero.default": (aten.count_nonzero.default, aten.nonzero_static.default, "size"),
    "aten.repeat_interleave.Tensor": (
        aten.sum.default,
        aten.repeat_interleave.Tensor,
        "output_size",
    ),
}


def count_first(plan: Plan, options: Options) -> None:
    size_queries: dict[Var, list[Node]] = {}
    for node in plan.graph.nodes:
        if node.op.name == "aten.sym_size.int" and node.args[1] == 0:
            size_queries.setdefault(node.args[0], []).append(node)
    nodes, moved = [], set()
    for node in plan.graph.nodes:
        if node in moved:
            continue
        form = _FORMS.get(node.op.name)
        if form is None or node.kwargs.get("output_size") is not None or not node.results[0].type:
            nodes.append(node)
            continue
        counter, sized, keyword = form
        result = node.results[0]
        total = plan.new_var(TensorType.scalar(torch.int64, result.tensor.device))
        count = plan.new_var(int)
        nodes.append(Node(operator_of(counter), node.args[:1], {}, [total], source=node.source))
        nodes.append(Node(operator_of(aten.item.default), [total], {}, [count], place=Place.HOST))
        for query in size_queries.get(result, ()):
            nodes.append(Node(operator_of(operator.pos), [count], {}, query.results))
            moved.add(query)
        kwargs = {keyword: result.tensor.shape[0]}
        nodes.append(dataclasses.replace(node, op=operator_of(sized), kwargs=kwargs))
    plan.graph.nodes = nodes
