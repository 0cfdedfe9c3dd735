"""Views, as plain values. What a view aliases is the partitioner's concern."""

from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten, axis_of, prims
from dynaxla.lowering.table import Op, rule


@rule(aten.alias, aten.detach, aten.lift_fresh, aten.alias_copy, aten.detach_copy)
def alias(op: Op, x: Value) -> Value:
    return x


@rule(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.view_copy.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze)
@rule(aten.squeeze_copy, aten.unsqueeze_copy)
def reshape(op: Op, x: Value, *arguments: Any) -> Value:
    return hlo.reshape(x, op.shape)


@rule(aten.expand, aten.expand_copy)
def expand(op: Op, x: Value, size: Sequence[Dim]) -> Value:
    return hlo.broadcast_to(x, op.shape)


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(op: Op, x: Value, shape: Sequence[Dim], dims: Sequence[int]) -> Value:
    return hlo.broadcast_in_dim(x, op.shape, dims)


@rule(aten.permute, aten.permute_copy)
def permute(op: Op, x: Value, dims: Sequence[int]) -> Value:
    return hlo.transpose(x, dims)


@rule(aten.transpose.int, aten.transpose_copy, aten.t, aten.t_copy)
def transpose(op: Op, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return hlo.transpose(x, order)


def from_either_end(position: Dim | Value, length: Dim) -> Dim | Value:
    """A position that counts from the end if it is negative."""
    if not isinstance(position, Value):
        low, high = sizes.bounds(position)
        if low >= 0 or high < 0:
            return position if low >= 0 else position + length
    position = hlo.as_value(position, hlo.i64)
    return hlo.where(position < 0, position + length, position)


def slice_start(start: Dim | Value | None, length: Dim) -> Dim | Value:
    position = from_either_end(0 if start is None else start, length)
    if isinstance(position, Value):
        return hlo.clamp(position, 0, length)
    # A start beyond the end takes nothing, wherever it lies.
    return sizes.maximum(position, 0) if sizes.bounds(position)[0] < 2**31 else 0


def selected(x: Value, axis: int, index: Dim | Value) -> Dim | Value:
    """The position that `select` means, checked unless tracing has done so."""
    position = from_either_end(index, x.shape[axis])
    if not isinstance(index, int) or not isinstance(x.shape[axis], int):
        value = hlo.as_value(position, hlo.i64)
        hlo.check(
            (value >= 0) & (value < x.shape[axis]), "select(): index out of range", IndexError
        )
    return position


@rule(aten.slice.Tensor, aten.slice_copy)
def slice_(op: Op, x: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    axis = axis_of(x, dim)
    return hlo.narrow(x, axis, slice_start(start, x.shape[axis]), op.shape[axis], int(step))


@rule(aten.narrow_copy.default)
def narrow(op: Op, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    axis = axis_of(x, dim)
    return hlo.narrow(x, axis, from_either_end(start, x.shape[axis]), length)


@rule(aten.select.int, aten.select_copy)
def select(op: Op, x: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    return hlo.squeeze(hlo.narrow(x, axis, selected(x, axis, index), 1), axis)


@rule(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
@rule(aten.split_copy, aten.split_with_sizes_copy)
def split(op: Op, x: Value, lengths: Any, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    start: Dim = 0
    pieces = []
    for result in op.results:
        assert result is not None
        pieces.append(hlo.narrow(x, axis, start, result.shape[axis]))
        start += result.shape[axis]
    return pieces


@rule(aten.unbind.int, aten.unbind_copy)
def unbind(op: Op, x: Value, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    return [hlo.squeeze(hlo.narrow(x, axis, i, 1), axis) for i in range(len(op.results))]
