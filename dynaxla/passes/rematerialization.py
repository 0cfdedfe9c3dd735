"""Keep the rematerialization of checkpointed activations where autograd put it.

What backward recomputes depends on no gradient, so XLA is free to do all of it first, and would
hold as much memory as if nothing had been checkpointed. Each stretch of it is made to wait for
the gradients that were computed before it.
"""

from dynaxla.ir.analysis import Analysis, is_xla_view
from dynaxla.ir.plan import Place, Plan, Var
from dynaxla.options import Options


def delay(plan: Plan, options: Options) -> None:
    if not any(node.rematerialized for node in plan.graph.nodes):
        return
    analysis = Analysis(plan.graph)
    rematerialized: set[Var] = set()
    unread: dict[Var, None] = {}
    for node in plan.graph.nodes:
        reads = [analysis.root(var, is_xla_view) for var in node.reads()]
        if node.place is Place.XLA and node.rematerialized:
            if rematerialized.isdisjoint(reads):
                node.after = tuple(unread)
            rematerialized.update(node.results)
        elif node.place is Place.XLA:
            unread = {var: None for var in unread if var not in reads}
            unread.update(dict.fromkeys(var for var in node.results if var.type))
