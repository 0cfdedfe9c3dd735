"""Views that are defined by strides or by bits, and the writes through them."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import layout, sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import bool_bytes
from dynaxla.lowering.arguments import at_least_1d, aten, axis_of, prims
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.table import Op, Traced, rule

Dims = Sequence[Dim]


def _addresses(shape: Dims, strides: Dims, offset: Dim | Value) -> Value:
    total = hlo.broadcast_to(hlo.as_value(offset, hlo.i64), shape)
    for axis, stride in enumerate(strides):
        total = total + hlo.iota(shape, axis) * stride
    return total


def _dense_order(shape: Dims, strides: Dims) -> Sequence[int] | None:
    """The axes, major first, if the elements fill one stretch of memory."""
    lengths, steps = [int(n) for n in shape], [int(stride) for stride in strides]
    order = layout.physical_order(lengths, steps)
    return order if 0 not in lengths and layout.is_dense(lengths, steps, order) else None


def _read(storage: Value, shape: Dims, strides: Dims, offset: Dim | Value) -> Value:
    order = _dense_order(shape, strides)
    if order is None:
        return hlo.take(storage, [_addresses(shape, strides, offset)], [0])
    stretch = hlo.narrow(storage, 0, offset, sizes.numel(shape))
    stored = hlo.reshape(stretch, [shape[axis] for axis in order])
    return hlo.transpose(stored, [order.index(axis) for axis in range(len(order))])


def _write(storage: Value, x: Value, strides: Dims, offset: Dim | Value) -> Value:
    order = _dense_order(x.shape, strides)
    if order is None:
        return hlo.put(storage, [_addresses(x.shape, strides, offset)], [0], x)
    return hlo.update_slice(storage, 0, offset, hlo.reshape(hlo.transpose(x, order), [x.numel]))


def _end(shape: Dims, strides: Dims, offset: Dim) -> int:
    return int(offset + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) + 1)


def _base(op: Op) -> tuple[Traced, Dims]:
    base = op.operands[0]
    require(base is not None and base.strides is not None, "its operand's strides are not known")
    assert base is not None and base.strides is not None
    return base, base.strides


def _storage(op: Op, x: Value, shape: Dims, strides: Dims, offset: Dim | Value) -> Value:
    """The memory that `x` lies in, long enough for the given view; zero where `x` is not."""
    base, base_strides = _base(op)
    length = _end(x.shape, base_strides, base.offset)
    if isinstance(offset, Value):
        # The view moves with the offset of an input, and may overhang it on either side.
        length += _end(shape, strides, 0)
        hlo.check(offset >= 0, "as_strided: the view starts before its base")
    else:
        length = max(length, _end(shape, strides, offset))
    return _write(hlo.full([length], 0, x.dtype), x, base_strides, base.offset)


@rule(aten.as_strided.default, prims.as_strided, aten.as_strided_copy)
def as_strided(op: Op, x: Value, shape: Dims, strides: Dims, offset: Dim | Value | None) -> Value:
    offset = _base(op)[0].offset if offset is None else offset
    return _read(_storage(op, x, shape, strides, offset), shape, strides, offset)


@rule(aten.as_strided_scatter, prims.as_strided_scatter)
def as_strided_scatter(
    op: Op, x: Value, update: Value, shape: Dims, strides: Dims, offset: Dim | Value | None
) -> Value:
    if 0 in update.extent:
        return x
    base, base_strides = _base(op)
    offset = base.offset if offset is None else offset
    storage = _write(
        _storage(op, x, shape, strides, offset), cast(update, x.dtype), strides, offset
    )
    return _read(storage, x.shape, base_strides, base.offset)


def _diagonal_indices(length: Dim, offset: Dim) -> list[Value]:
    steps = hlo.iota([length], 0)
    return [steps + sizes.maximum(-offset, 0), steps + sizes.maximum(offset, 0)]


@rule(aten.diagonal.default, aten.diagonal_copy)
def diagonal(op: Op, x: Value, offset: Dim, first: int, second: int) -> Value:
    axes = [axis_of(x, first), axis_of(x, second)]
    return hlo.move_axis(hlo.take(x, _diagonal_indices(op.shape[-1], offset), axes), 0, -1)


@rule(aten.diagonal_scatter)
def diagonal_scatter(
    op: Op, x: Value, update: Value, offset: Dim, first: int, second: int
) -> Value:
    indices = _diagonal_indices(update.shape[-1], offset)
    rows = hlo.move_axis(cast(update, x.dtype), -1, 0)
    return hlo.put(x, indices, [axis_of(x, first), axis_of(x, second)], rows)


@rule(aten.diagonal_backward)
def diagonal_backward(
    op: Op, grad: Value, shape: Dims, offset: Dim, first: int, second: int
) -> Value:
    return diagonal_scatter(op, hlo.full(op.shape, 0, op.dtype), grad, offset, first, second)


def _window_indices(count: Dim, size: Dim, step: Dim) -> Value:
    return hlo.iota([count, size], 0) * step + hlo.iota([count, size], 1)


@rule(aten.unfold, aten.unfold_copy)
def unfold(op: Op, x: Value, dim: int, size: Dim, step: Dim) -> Value:
    if not x.ndim:
        return hlo.reshape(x, op.shape)
    axis = axis_of(x, dim)
    windows = hlo.take(x, [_window_indices(op.shape[axis], size, step)], [axis])
    return hlo.move_axis(hlo.move_axis(windows, 1, -1), 0, axis)


@rule(aten.unfold_backward)
def unfold_backward(op: Op, grad: Value, shape: Dims, dim: int, size: Dim, step: Dim) -> Value:
    if not op.shape:
        return hlo.reduce_sum(grad, range(grad.ndim))
    axis = dim % len(op.shape)
    windows = hlo.move_axis(hlo.move_axis(hlo.widen(grad), axis, 0), -1, 1)
    indices = _window_indices(grad.shape[axis], size, step)
    return hlo.put(hlo.full(op.shape, 0, windows.dtype), [indices], [axis], windows, "add")


@rule(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(op: Op, x: Value) -> Value:
    return hlo.stack([hlo.real(x), hlo.imag(x)], -1)


@rule(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(op: Op, x: Value) -> Value:
    return hlo.make_complex(*(hlo.squeeze(hlo.narrow(x, x.ndim - 1, i, 1), -1) for i in (0, 1)))


@rule(aten._conj, aten._conj_copy)
def conjugate(op: Op, x: Value) -> Value:
    return hlo.conjugate(x)


@rule(aten._neg_view, aten._neg_view_copy)
def negate(op: Op, x: Value) -> Value:
    return -x


@rule(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(op: Op, x: Value, dtype: object) -> Value:
    source = view_as_real(op, x) if x.dtype.is_complex else x
    source = at_least_1d(bool_bytes.to_bytes(source) if x.dtype is hlo.pred else source)
    target = hlo.u8 if op.dtype is hlo.pred else op.dtype.real
    shape = [*op.shape, 2] if op.dtype.is_complex else list(op.shape)
    if target.bits > source.dtype.bits:
        source = hlo.reshape(source, [*shape, target.bits // source.dtype.bits])
    result = hlo.reshape(hlo.bitcast(source, target), shape)
    if op.dtype is hlo.pred:
        return bool_bytes.from_bytes(result)
    return view_as_complex(op, result) if op.dtype.is_complex else result
