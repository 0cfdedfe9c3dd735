"""Split an op whose size depends on data: count in XLA, read the count, then use it as a size."""

import operator

import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir.plan import Node, Plan, TensorType, Var
from dynaxla.ir.rewriter import Rewriter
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


def _define_length(rewriter: Rewriter, result: Var, count: Var) -> None:
    """Answer from `count` the queries of the length of `result`, which define its symbol."""
    for user in rewriter.analysis.users(result):
        if user.op.function is aten.sym_size.int and user.args[1] == 0:
            rewriter.erase(user)
            rewriter.add(Node(operator_of(operator.pos), [count], {}, user.results))


def count_first(plan: Plan, options: Options) -> None:
    with Rewriter(plan) as rewriter:
        for node in rewriter.nodes():
            form = _FORMS.get(node.op.name)
            if not form or node.kwargs.get("output_size") is not None or not node.results[0].type:
                continue
            counter, sized, keyword = form
            result = node.results[0]
            scalar = TensorType.scalar(torch.int64, result.tensor.device)
            total = rewriter.emit(counter, node.args[0], returns=scalar)
            _define_length(rewriter, result, rewriter.host(aten.item.default, total))
            rewriter.update(node, op=operator_of(sized), kwargs={keyword: result.tensor.shape[0]})
