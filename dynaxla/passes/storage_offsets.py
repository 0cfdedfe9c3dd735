"""Keep an explicit storage offset right when an input's own offset changes.

Dynamo does not guard storage offsets. A rule sees an input at the offset that it was traced
with, so an offset into the same storage must shift by the difference.
"""

import operator

import torch

from dynaxla.ir.analysis import Analysis
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options


def _passes_layout_on_in_xla(node: Node) -> bool:
    return node.traits.keeps_storage_layout and node.place in (Place.XLA, Place.VIEW)


def _input_behind(node: Node, analysis: Analysis) -> Var | None:
    """The input whose traced offset the storage that `node` addresses has, if there is one."""
    chain, root = analysis.chain(node.args[0], _passes_layout_on_in_xla)
    if root not in analysis.inputs or not isinstance(root.type, TensorType):
        return None
    # ATen itself follows the real offset of an input, and of its views.
    first = chain[0] if chain else node
    return root if first.place is Place.XLA else None


def follow_inputs(plan: Plan, options: Options) -> None:
    with Rewriter(plan) as rewriter:
        for node in rewriter.nodes():
            if not node.traits.addresses_storage:
                continue
            *others, offset = node.op.bind(node.args, node.kwargs).values()
            if offset is None or (origin := _input_behind(node, rewriter.analysis)) is None:
                continue
            actual = rewriter.host(torch.ops.aten.sym_storage_offset.default, origin)
            shift = rewriter.host(operator.sub, origin.tensor.offset, actual)
            shifted = rewriter.host(operator.add, offset, shift)
            rewriter.update(node, args=[*others, shifted], kwargs={})
            node.exact &= node.symbols()
