"""Write back only what changed, as when a step of decoding fills one row of a cache.

Functionalization turns such a write into a new copy of the whole input. If XLA need not hand that
copy out, the write is repeated on the input itself, from the indices and the new rows.
"""

import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir.plan import Place, Plan, Var
from dynaxla.options import Options

aten = torch.ops.aten


def write_slice(target: torch.Tensor, rows: torch.Tensor, *where: int | None) -> None:
    aten.slice(target, *where).copy_(rows)


def write_row(target: torch.Tensor, row: torch.Tensor, dim: int, index: int) -> None:
    target.select(dim, index).copy_(row)


_IN_PLACE = {
    "aten.index_copy.default": aten.index_copy_.default,
    "aten.index_put.default": aten.index_put_.default,
    "aten.slice_scatter.default": write_slice,
    "aten.select_scatter.default": write_row,
}


def narrow_write_backs(plan: Plan, options: Options) -> None:
    producer = {var: node for node in plan.graph.nodes for var in node.results}
    writes = [node for node in plan.graph.nodes if node.place is Place.WRITE_BACK]
    written = {node.args[0] for node in writes}
    returned = set(plan.output_vars())

    def base_of(var: Var) -> Var:
        while (node := producer.get(var)) and node.traits.view:
            var = node.args[0]
        return var

    for write in writes:
        if write.op.name != "aten.copy_.default" or returned & {write.args[1], *write.results}:
            continue
        target, update = write.args[0], producer.get(write.args[1])
        if not update or update.op.name not in _IN_PLACE or update.args[0] is not target:
            continue
        stale = any(base_of(var) in written for var in update.reads()[1:])
        # The functional op stays, and has checked the indices before anything is written.
        if update.place is Place.XLA and not stale and not update.kwargs:
            write.op, write.args = operator_of(_IN_PLACE[update.op.name]), list(update.args)
            write.results, write.after = (), update.results
