"""Hand XLA only the distinct elements of an expanded input, and broadcast them there.

XLA takes dense buffers, so the input would be copied out at its full size on every call.
"""

import dataclasses

from dynaxla.compat.operators import aten, operator_of
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var, map_leaves
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options

# A smaller input is copied in less time than the extra view takes.
_LARGE = 2**14


def _repeated_axes(type_: TensorType) -> list[int]:
    axes = zip(type_.shape, type_.strides or (), strict=False)
    return [
        axis
        for axis, (size, stride) in enumerate(axes)
        if sizes.same(stride, 0) and not sizes.same(size, 1) and sizes.bounds(size)[0] >= 1
    ]


def _expanded_anew(rewriter: Rewriter, var: Var, axes: list[int]) -> Var:
    distinct, shape = var, list(var.tensor.shape)
    for axis in axes:
        shape[axis] = 1
        part = rewriter.plan.new_var(dataclasses.replace(var.tensor, shape=tuple(shape)))
        op = operator_of(aten.slice.Tensor)
        rewriter.add(Node(op, [distinct, axis, 0, 1], {}, [part], place=Place.HOST))
        distinct = part
    whole = rewriter.plan.new_var(var.type)
    args = [distinct, list(var.tensor.shape)]
    rewriter.add(Node(operator_of(aten.expand.default), args, {}, [whole], place=Place.VIEW))
    return whole


def narrow(plan: Plan, options: Options) -> None:
    # A bundle has no host steps, and another device caches its inputs by their identity.
    if plan.target:
        return
    samples = plan.samples
    expanded = {
        var: axes
        for var in plan.graph.inputs
        if isinstance(var.type, TensorType)
        and (axes := _repeated_axes(var.type))
        and sizes.substitute(sizes.numel(var.type.shape), samples) >= _LARGE
    }
    if not expanded:
        return
    with Rewriter(plan) as rewriter:
        anew: dict[Var, Var] = {}
        for node in rewriter.nodes():
            read = [
                v for v in node.reads() if v in expanded and not rewriter.analysis.is_mutated(v)
            ]
            if not read or node.place not in (Place.XLA, Place.VIEW):
                continue
            for var in read:
                if var not in anew:
                    anew[var] = _expanded_anew(rewriter, var, expanded[var])
            args, kwargs = map_leaves(
                lambda x: anew.get(x, x) if isinstance(x, Var) else x, (node.args, node.kwargs)
            )
            rewriter.update(node, args=args, kwargs=kwargs)
