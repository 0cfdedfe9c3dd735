"""Write back only what changed, as when a step of decoding fills one row of a cache.

Functionalization turns such a write into a new copy of the whole input. If XLA need not hand that
copy out, the write is repeated on the input itself, from the indices and the new rows.
"""

import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir.plan import Place, Plan
from dynaxla.ir.rewriter import Rewriter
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
    writes = [node for node in plan.graph.nodes if node.place is Place.WRITE_BACK]
    if not writes:
        return
    written = {node.args[0] for node in writes}
    with Rewriter(plan) as rewriter:
        analysis = rewriter.analysis
        for write in writes:
            if write.op.function is not aten.copy_.default:
                continue
            target, source = write.args[:2]
            update = analysis.producer(source)
            if not update or update.op.name not in _IN_PLACE or update.args[0] is not target:
                continue
            returned = analysis.outputs & {source, *write.results}
            stale = any(analysis.root(var) in written for var in update.reads()[1:])
            # The functional op stays, and has checked the indices before anything is written.
            if update.place is Place.XLA and not (returned or stale or update.kwargs):
                op, args = operator_of(_IN_PLACE[update.op.name]), list(update.args)
                rewriter.update(write, op=op, args=args, results=(), after=update.results)
