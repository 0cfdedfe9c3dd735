"""Move the writes to a graph's inputs to its end, so that a graph that fails commits none."""

import dataclasses

from dynaxla.compat.operators import aten, operator_of
from dynaxla.ir.plan import Node, Place, Plan, Var
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options


def defer(plan: Plan, options: Options) -> None:
    if not options.functionalize:
        return
    with Rewriter(plan) as rewriter:
        analysis, writes = rewriter.analysis, []

        def is_of_input(argument: object) -> bool:
            return isinstance(argument, Var) and analysis.root(argument) in analysis.inputs

        for node in rewriter.nodes():
            if not node.traits.mutating or not is_of_input(node.args[0]):
                continue
            write = dataclasses.replace(node, place=Place.WRITE_BACK)
            if node.op.function is aten.copy_.default:
                target, source = node.args[:2]
                if is_of_input(source):
                    # An earlier write-back may change the input that this one reads.
                    source = _snapshot(rewriter, source)
                    write.args = (target, source)
                for result in node.results:
                    rewriter.replace_uses(result, source)
            rewriter.erase(node)
            writes.append(write)
        for write in writes:
            rewriter.add(write)


def _snapshot(rewriter: Rewriter, var: Var) -> Var:
    type_ = var.type and dataclasses.replace(var.tensor, strides=None, offset=0, dense=True)
    copy = rewriter.plan.new_var(type_)
    rewriter.add(Node(operator_of(aten.clone.default), [var], {}, [copy]))
    return copy
