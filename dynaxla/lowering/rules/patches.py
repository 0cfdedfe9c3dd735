"""Ops that trade space for channels: pixel and channel shuffles, `unfold` and `fold`."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten, per_axis
from dynaxla.lowering.table import Op, rule

Ints = Sequence[int]


def _shuffled(op: Op, x: Value, split: Sequence[Dim], order: Ints) -> Value:
    """Split the last three axes, and put the parts in another order."""
    batch = x.ndim - 3
    parts = hlo.reshape(x, [*x.shape[:batch], *split])
    return hlo.reshape(hlo.transpose(parts, [*range(batch), *(batch + a for a in order)]), op.shape)


@rule(aten.pixel_shuffle.default)
def pixel_shuffle(op: Op, x: Value, factor: int) -> Value:
    require(factor > 0, "its factor is not positive")
    return _shuffled(op, x, [op.shape[-3], factor, factor, *x.shape[-2:]], [0, 3, 1, 4, 2])


@rule(aten.pixel_unshuffle.default)
def pixel_unshuffle(op: Op, x: Value, factor: int) -> Value:
    split = [x.shape[-3], op.shape[-2], factor, op.shape[-1], factor]
    return _shuffled(op, x, split, [0, 2, 4, 1, 3])


@rule(aten.channel_shuffle.default)
def channel_shuffle(op: Op, x: Value, groups: Dim) -> Value:
    grouped = hlo.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return hlo.reshape(hlo.move_axis(grouped, 1, 2), op.shape)


def _patch_positions(lengths: Sequence[Dim], *geometry: Ints) -> list[Value]:
    """The row and column of ``[*kernel, *patches]`` in the image; -1 in the padding."""
    positions = []
    by_axis = zip(lengths, *(per_axis(numbers, 2) for numbers in geometry), strict=True)
    for axis, (length, kernel, dilation, padding, stride) in enumerate(by_axis):
        count = (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        shape = [kernel, 1, count, 1] if axis == 0 else [1, kernel, 1, count]
        position = hlo.iota(shape, axis) * dilation + hlo.iota(shape, axis + 2) * stride - padding
        positions.append(hlo.where((position >= 0) & (position < length), position, -1))
    return hlo.broadcast_all(*positions)


@rule(aten.im2col.default)
def to_patches(op: Op, x: Value, *geometry: Ints) -> Value:
    require(not x.dtype.is_integer, "its operand is of integers")
    rows, columns = _patch_positions(x.shape[-2:], *geometry)
    taken = hlo.take(x, [rows, columns], [x.ndim - 2, x.ndim - 1])
    patches = hlo.transpose(taken, [*range(4, taken.ndim), *range(4)])
    return hlo.reshape(hlo.where((rows >= 0) & (columns >= 0), patches, 0), op.shape)


@rule(aten.col2im.default)
def from_patches(op: Op, x: Value, size: Sequence[Dim], *geometry: Ints) -> Value:
    require(not x.dtype.is_integer and math.prod(x.extent), "its operand is empty or of integers")
    x, batch = hlo.widen(x), len(op.shape) - 2
    rows, columns = _patch_positions(op.shape[-2:], *geometry)
    patches = hlo.reshape(x, [*op.shape[:-2], *rows.shape])
    updates = hlo.transpose(patches, [*range(batch, batch + 4), *range(batch)])
    zeros = hlo.full(op.shape, 0, x.dtype)
    return hlo.put(zeros, [rows, columns], [batch, batch + 1], updates, "add")
