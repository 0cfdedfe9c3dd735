"""Ops that create or rearrange elements."""

import math
from collections.abc import Sequence

from dynaxla.hlo import axes, dtypes, padding, static
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Number, Value, emit
from dynaxla.hlo.static import replaced
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim, Shape, Size


def full(shape: Sequence[Dim], value: Number | Size, dtype: DType) -> Value:
    if isinstance(value, Size):
        return broadcast_to(padding.size_value(value, dtype), shape)
    return broadcast_to(static.constant(value, dtype), shape)


def iota(shape: Sequence[Dim], axis: int, dtype: DType = dtypes.i64) -> Value:
    """Each element's index along `axis`."""
    counting = dtype if dtype.is_integer and dtype.bits >= 32 else dtypes.i64
    index = padding.positions(shape[axis], counting)
    if dtype is not counting:
        index = emit("convert", [index], index.shape, dtype)
    return broadcast_in_dim(index, shape, [axis % len(shape)])


def broadcast_in_dim(x: Value, shape: Sequence[Dim], dims: Sequence[int]) -> Value:
    """Broadcast to `shape`, axis `i` becoming axis ``dims[i]``. Axes keep the packing of `x`."""
    result = list(shape)
    for axis, target in enumerate(dims):
        if sizes.same(x.shape[axis], shape[target]):
            result[target] = x.shape[axis]
        elif not sizes.same(x.shape[axis], 1):
            x = padding.repack(x, axis, shape[target])
    if sizes.same_shape(x.shape, result) and list(dims) == list(range(x.ndim)):
        return x
    return static.broadcast(x, result, dims)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    return broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def is_spread(x: Value, axis: int) -> bool:
    """Whether `x` only repeats itself along `axis`, so that any packing suits it."""
    if x.op.name != "broadcast_in_dim":
        return False
    dims = x.op.attributes["broadcast_dimensions"]
    return axis not in dims or x.op.operands[0].extent[dims.index(axis)] == 1


def broadcast_shape(values: Sequence[Value]) -> Shape:
    """The common shape. Each axis is packed as in the largest operand that varies along it."""
    rank = max(value.ndim for value in values)
    shape: list[Dim] = [1] * rank
    settled = [False] * rank
    for value in sorted(values, key=lambda value: -value.volume):
        for axis, dim in enumerate(value.shape):
            target = axis + rank - value.ndim
            if not settled[target] and not sizes.same(dim, 1):
                shape[target], settled[target] = dim, not is_spread(value, axis)
    return tuple(shape)


def conform(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast to `shape` and repack to match it exactly."""
    if len(shape) == x.ndim and all(map(axes.same_packing, x.shape, shape)):
        return x
    x = broadcast_to(x, shape)
    for axis, dim in enumerate(shape):
        if is_spread(x, axis) and axes.capacity(dim) == x.extent[axis]:
            x = x.labelled(replaced(x.shape, axis, dim))
    return padding.align(x, shape)


def broadcast_all(*values: Value) -> list[Value]:
    shape = broadcast_shape(values)
    return [conform(value, shape) for value in values]


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    order = [axis % x.ndim for axis in permutation]
    shape = [x.shape[axis] for axis in order]
    if x.op.name == "transpose":
        x, order = x.op.operands[0], [x.op.attributes["permutation"][axis] for axis in order]
    if order == sorted(order):
        return x.labelled(shape)
    if x.op.name == "broadcast_in_dim":
        dims = [order.index(axis) for axis in x.op.attributes["broadcast_dimensions"]]
        if dims == sorted(dims):
            return static.broadcast(x.op.operands[0], shape, dims)
    return emit("transpose", [x], shape, x.dtype, {"permutation": tuple(order)})


def physical_order(values: Sequence[Value]) -> list[int] | None:
    """The major-to-minor order of `values` before their transposes; an op is best done in it.

    Transposes thus sink through the ops between two convolutions, meet, and cancel.
    """
    solid = [x for x in values if x.op.name != "broadcast_in_dim"]
    orders = {x.op.attributes.get("permutation") for x in solid}
    rank = values[0].ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    order = channels_last if rank > 3 and channels_last in orders else None
    order = orders.pop() if len(orders) == 1 else order
    return [order.index(axis) for axis in range(rank)] if order else None


def untranspose(x: Value, order: Sequence[int]) -> Value:
    return transpose(x, [order.index(axis) for axis in range(x.ndim)])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return transpose(x, order)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    if sizes.same(sizes.numel(shape), 0) or 0 in x.extent:
        return full(shape, 0, x.dtype)
    if (regrouped := axes.regroup(x.shape, shape)) is not None:
        return static.reshape(x, regrouped)
    # Elements must move. A constant minor factor that both sides share moves as whole rows.
    old, new = axes.factors_of(x.shape) or [1], axes.factors_of(shape) or [1]
    row = 1
    if isinstance(old[-1], int) and isinstance(new[-1], int):
        row = math.gcd(old[-1], new[-1])
        old[-1], new[-1] = old[-1] // row, new[-1] // row
    rows = static.reshape(x, [axes.merge(old), row])
    return static.reshape(padding.repack(rows, 0, axes.merge(new)), shape)


def unsqueeze(x: Value, axis: int) -> Value:
    shape = list(x.shape)
    shape.insert(axis % (x.ndim + 1), 1)
    return static.reshape(x, shape)


def squeeze(x: Value, axis: int) -> Value:
    return static.reshape(x, [dim for i, dim in enumerate(x.shape) if i != axis % x.ndim])


def _offsets(x: Value, axis: int, start: Dim | Value) -> list[Value]:
    offset = start if isinstance(start, Value) else padding.size_value(start)
    return replaced([static.constant(0, offset.dtype)] * x.ndim, axis, offset)


def _latest(x: Value, axis: int, start: Dim | Value) -> int:
    """The highest position at which a window that lies within `x` can start."""
    upper = math.inf if isinstance(start, Value) else sizes.bounds(start)[1]
    return int(max(min(upper, x.extent[axis]), 0))


def _before_updates(x: Value, axis: int, start: int, length: int) -> tuple[Value, int]:
    """An earlier value that holds this slice of `x`, and where. Updating `x` may copy all of it."""
    while x.op.name == "dynamic_update_slice" and not x.is_padded:
        old, update, *offsets = x.op.operands
        if offsets[axis].op.name != "constant":
            break
        first, count = int(offsets[axis].op.attributes["value"]), update.extent[axis]
        if start + length <= first or first + count <= start:
            x = old.buffer
            continue
        is_within = first <= start and start + length <= first + count
        if is_within and update.extent == tuple(replaced(x.extent, axis, count)):
            return update.buffer, start - first
        break
    return x, start


def narrow(x: Value, axis: int, start: Dim | Value, length: Dim, step: int = 1) -> Value:
    """`length` elements of `axis`, `step` apart, from `start` on. They must all lie within `x`."""
    if sizes.same(start, 0) and sizes.same(length, x.shape[axis]) and step == 1:
        return x
    if order := physical_order([x]):
        stored = transpose(x, order)
        return untranspose(narrow(stored, order.index(axis % x.ndim), start, length, step), order)
    if isinstance(start, int) and isinstance(length, int) and step == 1:
        x, start = _before_updates(x, axis % x.ndim, start, length)
    x, length = padding.compact(x, [axis]), axes.as_prefix(length)
    span = max((axes.capacity(length) - 1) * step + 1, 0)
    if isinstance(start, int):
        return static.slice_axis(static.grow(x, axis, start + span), axis, start, length, step)
    if isinstance(length, Size):
        # XLA would shift a window whose padding overhangs the buffer.
        x = static.grow(x, axis, _latest(x, axis, start) + span)
    x = static.grow(x, axis, span)
    attributes = {"slice_sizes": tuple(replaced(x.extent, axis, span))}
    shape = replaced(x.shape, axis, span)
    window = emit("dynamic_slice", [x, *_offsets(x, axis, start)], shape, x.dtype, attributes)
    return static.slice_axis(window, axis, 0, length, step)


def _write(x: Value, axis: int, start: Dim | Value, update: Value) -> Value:
    """Write the whole buffer of `update`, growing `x` if its padding could overhang."""
    if isinstance(update.shape[axis], Size):
        x = static.grow(x, axis, _latest(x, axis, start) + update.extent[axis])
    x = static.grow(x, axis, update.extent[axis])
    return emit("dynamic_update_slice", [x, update, *_offsets(x, axis, start)], x.shape, x.dtype)


def update_slice(x: Value, axis: int, start: Dim | Value, update: Value) -> Value:
    """`x` with `update` written along `axis` from `start` on. It must lie within `x`."""
    x = padding.compact(x, [axis])
    length = axes.as_prefix(update.shape[axis])
    update = conform(update, replaced(x.shape, axis, length))
    if (inside := padding.valid(update.shape, [axis])) is not None:
        old = narrow(x, axis, start, length)
        update = emit("select", [inside, update, old], update.shape, x.dtype)
    return padding.fit(_write(x, axis, start, update), axis, x.shape[axis])


def concatenate(values: Sequence[Value], axis: int) -> Value:
    axis %= values[0].ndim
    if order := physical_order(values):
        joined = _concatenate([transpose(x, order) for x in values], order.index(axis))
        return untranspose(joined, order)
    return _concatenate(values, axis)


def _concatenate(values: Sequence[Value], axis: int) -> Value:
    common = broadcast_shape([v.labelled(replaced(v.shape, axis, v.extent[axis])) for v in values])
    parts = [conform(v, replaced(common, axis, axes.as_prefix(v.shape[axis]))) for v in values]
    if len(parts) == 1:
        return parts[0]
    total: Dim = sum(part.shape[axis] for part in parts)
    if not any(isinstance(part.shape[axis], Size) for part in parts[:-1]):
        shape = replaced(common, axis, sum(part.extent[axis] for part in parts))
        joined = emit("concatenate", parts, shape, parts[0].dtype, {"dimension": axis})
        return padding.fit(joined, axis, total)
    if len(parts) == 2 and sizes.same(parts[1].shape[axis], 1):
        # One more row, as when a cache grows: a single pass, where a write would copy twice.
        shape = replaced(common, axis, total)
        old = padding.fit(parts[0], axis, total)
        is_old = padding.before(shape, axis, parts[0].shape[axis])
        return emit("select", [is_old, old, conform(parts[1], shape)], shape, old.dtype)
    # Each part overwrites the padding of the one before.
    joined = static.grow(parts[0], axis, axes.capacity(total))
    start = parts[0].shape[axis]
    for part in parts[1:]:
        joined, start = _write(joined, axis, start, part), start + part.shape[axis]
    return padding.fit(joined, axis, total)


def stack(values: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(value, axis) for value in values], axis)


def reverse(x: Value, along: Sequence[int]) -> Value:
    x = padding.compact(x, along)
    flipped = emit("reverse", [x], x.shape, x.dtype, {"dimensions": tuple(along)})
    for axis in along:
        if isinstance(dim := x.shape[axis], Size):
            whole = flipped.labelled(replaced(flipped.shape, axis, x.extent[axis]))
            flipped = narrow(whole, axis, x.extent[axis] - dim, dim)
    return flipped


def pad(x: Value, fill: Value | Number, widths: Sequence[Sequence[Dim]]) -> Value:
    """Pad each axis by (before, after) or (before, after, between). Negative widths crop."""
    if order := physical_order([x]):
        return untranspose(pad(transpose(x, order), fill, [widths[a] for a in order]), order)
    scalar = fill if isinstance(fill, Value) else static.constant(fill, x.dtype)
    fixed = [(0, 0, 0)] * x.ndim
    for axis, (before, after, *rest) in enumerate(widths):
        between = int(rest[0]) if rest else 0
        if all(isinstance(n, int) for n in (before, after, x.shape[axis])):
            fixed[axis] = (int(before), int(after), between)
        elif between or not (sizes.same(before, 0) and sizes.same(after, 0)):
            x = _pad_symbolic_axis(x, scalar, axis, before, after, between)
    return static.pad(x, scalar, fixed)


def _pad_symbolic_axis(
    x: Value, fill: Value, axis: int, before: Dim, after: Dim, between: int
) -> Value:
    x = padding.compact(x, [axis])
    length = x.shape[axis] + sizes.maximum(x.shape[axis] - 1, 0) * between
    if between:
        widths = replaced([(0, 0, 0)] * x.ndim, axis, (0, 0, between))
        x = padding.fit(static.pad(x, fill, widths), axis, length)
    front, back = sizes.maximum(before, 0), sizes.maximum(after, 0)
    margins = [broadcast_to(fill, replaced(x.shape, axis, n)) for n in (front, back)]
    whole = concatenate([margins[0], x, margins[1]], axis)
    return narrow(whole, axis, front - before, before + length + after)
