"""Ops that copy elements to new places: joining, flipping, padding, and writes through views."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten, axis_of, flat
from dynaxla.lowering.promotion import cast, fill_value
from dynaxla.lowering.rules.views import selected, slice_start, transpose
from dynaxla.lowering.table import Op, rule


@rule(aten.cat.default)
def concatenate(op: Op, tensors: Sequence[Value], dim: int) -> Value:
    # torch skips tensors of shape [0] whatever the rank of the others.
    return hlo.concatenate([cast(x, op.dtype) for x in tensors if x.ndim == len(op.shape)], dim)


@rule(aten.stack)
def stack(op: Op, tensors: Sequence[Value], dim: int) -> Value:
    return hlo.stack([cast(x, op.dtype) for x in tensors], dim)


@rule(aten.flip)
def flip(op: Op, x: Value, dims: Sequence[int]) -> Value:
    return hlo.reverse(x, [dim % x.ndim for dim in dims]) if x.ndim and dims else x


@rule(aten.roll.default)
def roll(op: Op, x: Value, shifts: Sequence[Dim], dims: Sequence[int]) -> Value:
    y = x if dims and x.ndim else flat(x)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(y, dim)
        length = y.shape[axis]
        if isinstance(length, int) and isinstance(shift, int):
            cut = -shift % length
            parts = [hlo.narrow(y, axis, cut, length - cut), hlo.narrow(y, axis, 0, cut)]
            y = hlo.concatenate(parts, axis)
        else:
            y = hlo.narrow(hlo.concatenate([y, y], axis), axis, -shift % length, length)
    return hlo.reshape(y, op.shape)


@rule(aten.rot90.default)
def rotate(op: Op, x: Value, turns: int, dims: Sequence[int]) -> Value:
    first, second = (dim % x.ndim for dim in dims)
    flipped = {0: [], 1: [second], 2: [first, second], 3: [first]}[int(turns) % 4]
    x = hlo.reverse(x, flipped) if flipped else x
    return transpose(op, x, first, second) if len(flipped) == 1 else x


@rule(aten.diag_embed.default)
def diagonal_matrix(op: Op, x: Value, offset: int, rows: int, columns: int) -> Value:
    rows, columns, offset = rows % (x.ndim + 1), columns % (x.ndim + 1), int(offset)
    x = hlo.pad(x, 0, [(0, 0)] * (x.ndim - 1) + [(max(offset, 0), max(-offset, 0))])
    others = [axis for axis in range(x.ndim + 1) if axis not in (rows, columns)]
    order = sorted(range(x.ndim), key=[*others, columns].__getitem__)
    spread = hlo.broadcast_in_dim(hlo.transpose(x, order), op.shape, sorted([*others, columns]))
    is_diagonal = hlo.eq(hlo.iota(op.shape, columns) - hlo.iota(op.shape, rows), offset)
    return hlo.where(is_diagonal, spread, 0)


@rule(aten.repeat)
def repeat(op: Op, x: Value, repeats: Sequence[Dim]) -> Value:
    shape = [1] * (len(repeats) - x.ndim) + list(x.shape)
    tiles = [dim for pair in zip(repeats, shape, strict=True) for dim in pair]
    tiled = hlo.broadcast_in_dim(hlo.reshape(x, shape), tiles, range(1, len(tiles), 2))
    return hlo.reshape(tiled, op.shape)


@rule(aten.constant_pad_nd)
def constant_pad(op: Op, x: Value, widths: Sequence[Dim], value: hlo.Operand) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return hlo.pad(x, fill_value(value, x.dtype), [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1])


def _write_slice(x: Value, axis: int, start: Dim | Value, step: int, update: Value) -> Value:
    if sizes.same(update.shape[axis], 0):
        return x
    if step > 1:
        gaps = hlo.replaced([(0, 0, 0)] * x.ndim, axis, (0, 0, step - 1))
        update = hlo.pad(update, 0, gaps)
        on_step = hlo.eq(hlo.remainder(hlo.iota(update.shape, axis), step), 0)
        update = hlo.where(on_step, update, hlo.narrow(x, axis, start, update.shape[axis]))
    return hlo.update_slice(x, axis, start, update)


@rule(aten.slice_scatter)
def slice_scatter(
    op: Op, x: Value, update: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Value:
    axis = axis_of(x, dim)
    start_at = slice_start(start, x.shape[axis])
    return _write_slice(x, axis, start_at, int(step), cast(update, x.dtype))


@rule(aten.select_scatter)
def select_scatter(op: Op, x: Value, update: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    row = hlo.unsqueeze(cast(update, x.dtype), axis)
    return hlo.update_slice(x, axis, selected(x, axis, index), row)


@rule(aten.slice_backward)
def slice_backward(
    op: Op, grad: Value, shape: Sequence[Dim], dim: int, start: Dim, end: Dim, step: Dim
) -> Value:
    return slice_scatter(op, hlo.full(op.shape, 0, op.dtype), grad, dim, start, end, step)


@rule(aten.select_backward)
def select_backward(op: Op, grad: Value, shape: Sequence[Dim], dim: int, index: Dim) -> Value:
    return select_scatter(op, hlo.full(op.shape, 0, op.dtype), grad, dim, index)
