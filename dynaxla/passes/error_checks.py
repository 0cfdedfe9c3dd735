"""Free linalg's error checks of their effect tokens, so that they can run in XLA.

A token only orders effects, and checks keep their order anyway. Beside an effect of another kind,
such as a print, all stay as they are.
"""

import torch

from dynaxla.ir.plan import Plan, Var, map_leaves
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options

_CHECK = torch.ops.aten._linalg_check_errors.default


def drop_tokens(plan: Plan, options: Options) -> None:
    effects = [node for node in plan.graph.nodes if node.op.name == "higher_order.with_effects"]
    if not effects or any(node.args[1].function is not _CHECK for node in effects):
        return
    passed_on: dict[Var, Var] = {}
    with Rewriter(plan) as rewriter:
        for node in effects:
            token, op, *args = node.args
            passed_on[node.results[0]] = token
            rewriter.replace_uses(node.results[0], token)
            rewriter.update(node, op=op, args=args, results=(), returns_many=False)
    plan.graph.outputs = map_leaves(
        lambda output: passed_on.get(output, output) if isinstance(output, Var) else output,
        plan.graph.outputs,
    )
