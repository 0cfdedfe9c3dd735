"""Split an op whose size depends on data: count in XLA, read the count, then use it as a size."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch

from dynaxla.compat.operators import aten, operator_of
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import Node, Plan, TensorType, Var
from dynaxla.ir.rewriter import Rewriter
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.rules.unique import number_of_bins, unique_padded
from dynaxla.options import Options

# Slices are ordered by one sort for each of their elements, where ATen needs one sort in all.
_WIDEST_SORTED_SLICE = 256


def _row_major(like: Var, *shape: Dim, dtype: torch.dtype = torch.int64) -> TensorType:
    order = tuple(range(len(shape)))
    return TensorType(dtype, shape, like.tensor.device, order, layout.dense_strides(shape))


def _define_length(rewriter: Rewriter, node: Node, total: Var, axis: int = 0) -> None:
    """Read `total`, and answer from it the queries of the length, which define its symbol."""
    count = rewriter.host(aten.item.default, total)
    for user in rewriter.analysis.users(node.results[0]):
        if user.op.function is aten.sym_size.int and user.args[1] == axis:
            rewriter.erase(user)
            rewriter.add(Node(operator_of(operator.pos), [count], {}, user.results))


def _count(rewriter: Rewriter, node: Node, counter: Any, *args: Any) -> Dim:
    x = node.args[0]
    _define_length(rewriter, node, rewriter.emit(counter, x, *args, returns=_row_major(x)))
    return node.results[0].tensor.shape[0]


def _nonzero(rewriter: Rewriter, node: Node) -> None:
    size = _count(rewriter, node, aten.count_nonzero.default)
    rewriter.update(node, op=operator_of(aten.nonzero_static.default), kwargs={"size": size})


def _repeat_interleave(rewriter: Rewriter, node: Node) -> None:
    if node.kwargs.get("output_size") is None:
        rewriter.update(node, kwargs={"output_size": _count(rewriter, node, aten.sum.default)})


def _bincount(rewriter: Rewriter, node: Node) -> None:
    _count(rewriter, node, number_of_bins, node.op.bind(node.args, node.kwargs)["minlength"])


def _unique_of_nothing(rewriter: Rewriter, node: Node, axis: int) -> None:
    def zeros(type_: TensorType) -> Var:
        placed = {"dtype": type_.dtype, "device": torch.device(type_.device)}
        return rewriter.emit(aten.zeros.default, type_.shape, returns=type_, **placed)

    _define_length(rewriter, node, zeros(_row_major(node.args[0])), axis)
    rewriter.replace(node, [zeros(result.tensor) for result in node.results])


def _unique(rewriter: Rewriter, node: Node) -> None:
    x, dim = node.args[0], node.op.bind(node.args, node.kwargs).get("dim")
    shape, consecutive = x.tensor.shape, node.op.function is aten.unique_consecutive.default
    if x.tensor.dtype.is_complex or (dim is not None and not shape):
        return
    dim = dim and dim % len(shape)
    if empty_axes := [axis for axis, n in enumerate(shape) if sizes.same(n, 0)]:
        # Any other choice of `dim` is an error, which ATen raises.
        if dim is None or empty_axes == [dim]:
            _unique_of_nothing(rewriter, node, dim or 0)
        return
    if dim is not None:
        samples = rewriter.plan.samples
        width = sizes.substitute(sizes.numel([*shape[:dim], *shape[dim + 1 :]]), samples)
        if width > _WIDEST_SORTED_SLICE and not consecutive:
            return
        if not _correct_types(rewriter, node, dim, len(shape)):
            return
    most = sizes.numel(shape) if dim is None else shape[dim]
    distinct, inverse = node.results[:2]
    with_inverse = rewriter.analysis.is_used(inverse) and not _is_empty(inverse)
    types = [
        _row_major(x, *([most] if dim is None else shape), dtype=x.tensor.dtype),
        _row_major(x, *(inverse.tensor.shape if with_inverse else [0])),
        _row_major(x, most),
        _row_major(x),
    ]
    *padded, total = rewriter.emit(unique_padded, x, dim, consecutive, with_inverse, returns=types)
    _define_length(rewriter, node, total, dim or 0)
    parts: list[Var | None] = []
    for result, whole, axis in zip(node.results, padded, [dim or 0, 0, 0], strict=False):
        if not rewriter.analysis.is_used(result):
            parts.append(None)
        elif result is inverse:
            parts.append(whole)
        else:
            length = 0 if _is_empty(result) else distinct.tensor.shape[dim or 0]
            parts.append(
                rewriter.emit(aten.slice_copy.Tensor, whole, axis, 0, length, returns=result.type)
            )
    rewriter.replace(node, parts)


def _correct_types(rewriter: Rewriter, node: Node, dim: int, rank: int) -> bool:
    """Tracing says row-major, where eager stores slice by slice; and may get dim=-1 wrong.

    What was traced from the results may rely on either. False if a shape must stay wrong.
    """
    distinct, _, counts = node.results
    users = [user for var in (distinct, counts) for user in rewriter.analysis.users(var)]
    shape = distinct.tensor.shape[:rank]
    if len(distinct.tensor.shape) != rank:
        if not all(user.traits.host for user in users):
            return False
        counts.type = _row_major(counts, shape[dim])
    if not any(user.traits.view for user in users):
        order = (dim, *(axis for axis in range(rank) if axis != dim))
        strides = layout.dense_strides(shape, order)
        distinct.type = dataclasses.replace(
            distinct.tensor, shape=shape, order=order, strides=strides
        )
    return True


def _is_empty(var: Var) -> bool:
    return sizes.same_shape(var.tensor.shape, [0])


SPLITS: dict[Any, Callable[[Rewriter, Node], None]] = {
    aten.nonzero.default: _nonzero,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.bincount.default: _bincount,
    aten._unique.default: _unique,
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique,
    aten.unique_consecutive.default: _unique,
}


def count_first(plan: Plan, options: Options) -> None:
    with Rewriter(plan) as rewriter:
        for node in rewriter.nodes():
            split = SPLITS.get(node.op.function)
            if split and all(isinstance(v.type, TensorType) for v in (node.args[0], *node.results)):
                split(rewriter, node)
