"""Reads and writes by index tensors. XLA would clamp or drop a bad index, so each is checked."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes, traits
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import at_least_1d, aten, axis_of, flat
from dynaxla.lowering.promotion import cast, fill_value, rounded
from dynaxla.lowering.table import Op, rule

Indices = Sequence[Value | None]


def checked(
    index: Value, length: Dim, wraps: bool = False, error: type[Exception] = IndexError
) -> Value:
    """`index` as int64, counted from the end where it is negative and `wraps` allows that."""
    require(index.dtype in (hlo.i32, hlo.i64), "its index is neither int32 nor int64")
    index = hlo.convert(index, hlo.i64)
    if wraps:
        index = hlo.where(index < 0, index + length, index)
    hlo.check((index >= 0) & (index < length), "index out of range", error)
    return index


def _place_index_axes(x: Value, count: int, position: int) -> Value:
    """Move the first `count` axes so that they start at `position`."""
    rest = list(range(count, x.ndim))
    return hlo.transpose(x, [*rest[:position], *range(count), *rest[position:]])


@rule(aten.embedding)
def embedding(op: Op, table: Value, ids: Value, *options: object) -> Value:
    return hlo.take(table, [checked(ids, table.shape[0])], [0])


@rule(aten.embedding_dense_backward)
def embedding_backward(
    op: Op, grad: Value, ids: Value, rows: Dim, padding_index: Dim, scale_by_frequency: bool
) -> Value:
    grad, ids = hlo.widen(grad), hlo.convert(ids, hlo.i64)
    if scale_by_frequency:
        counts = hlo.put(
            hlo.full([rows], 0, grad.dtype), [ids], [0], hlo.full([], 1, grad.dtype), "add"
        )
        grad = grad / hlo.unsqueeze(hlo.take(counts, [ids], [0]), -1)
    ids = hlo.where(hlo.eq(ids, padding_index), -1, ids)
    return hlo.put(hlo.full(op.shape, 0, grad.dtype), [ids], [0], grad, "add")


@rule(aten.index_select.default)
def index_select(op: Op, x: Value, dim: int, index: Value) -> Value:
    axis, x = axis_of(x, dim), at_least_1d(x)
    rows = hlo.take(x, [checked(at_least_1d(index), x.shape[axis])], [axis])
    return hlo.reshape(hlo.move_axis(rows, 0, axis), op.shape)


def covered_by(x: Value, index: Value, axis: int | None) -> Value:
    """The leading part of `x` that `index` spans, on every axis but `axis`."""
    for other in range(x.ndim):
        if other != axis:
            x = hlo.narrow(x, other, 0, index.shape[other])
    return x


@rule(aten.gather.default)
def gather(op: Op, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    axis, x, index = axis_of(x, dim), at_least_1d(x), at_least_1d(index)
    index = checked(index, x.shape[axis], error=RuntimeError)
    return hlo.reshape(hlo.take_along(covered_by(x, index, axis), index, axis), op.shape)


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (hlo.pred, hlo.u8)


def _advanced(op: Op, x: Value, indices: Indices) -> tuple[list[Value], list[int], int]:
    """The index tensors, the axes that they index, and where their own axes go in the result."""
    require(not any(map(_is_mask, indices)), "it mixes masks with other indices")
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    tensors = [index for index in indices if index is not None]
    if not traits.of(op.operator).unchecked_indices:
        tensors = hlo.broadcast_all(*tensors)
        tensors = [checked(i, x.shape[a], wraps=True) for i, a in zip(tensors, axes, strict=True)]
    else:
        tensors = [hlo.where(i < 0, i + x.shape[a], i) for i, a in zip(tensors, axes, strict=True)]
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    return hlo.broadcast_all(*tensors), axes, axes[0] if adjacent else 0


@rule(aten.index.Tensor, aten._unsafe_index)
def index(op: Op, x: Value, indices: Indices) -> Value:
    tensors, axes, position = _advanced(op, x, indices)
    return _place_index_axes(hlo.take(x, tensors, axes), tensors[0].ndim, position)


def _put_by_mask(x: Value, first: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """Without a gather of the true positions, whose number would depend on the data."""
    mask, trailing = cast(mask, hlo.pred), x.ndim - first - mask.ndim
    shape = [1] * (first + 1 + trailing - values.ndim) + list(values.shape)
    require(len(shape) == first + 1 + trailing, "the values have more axes than their place")
    values = hlo.reshape(values, shape)
    if sizes.same(shape[first], 1):
        values = hlo.reshape(values, shape[:first] + [1] * mask.ndim + shape[first + 1 :])
    else:
        flat = hlo.convert(hlo.reshape(mask, [mask.numel]), hlo.i64)
        hlo.check(hlo.eq(hlo.reduce_sum(flat, [0]), shape[first]), "shape mismatch: value tensor")
        ranks = hlo.reshape(hlo.cumulative(flat, 0, "add") - 1, mask.shape)
        values = _place_index_axes(hlo.take(values, [ranks], [first]), mask.ndim, first)
    spread = hlo.broadcast_in_dim(mask, x.shape, range(first, first + mask.ndim))
    return hlo.where(spread, x + values if accumulate else values, x)


@rule(aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl)
def index_put(
    op: Op, x: Value, indices: Indices, values: Value, accumulate: bool, unsafe: bool = False
) -> Value:
    values = cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_by_mask(x, *given[0], values, accumulate)
    tensors, axes, position = _advanced(op, x, indices)
    rest = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    shape, count = [*rest[:position], *tensors[0].shape, *rest[position:]], tensors[0].ndim
    if values.ndim > len(shape):
        values = hlo.reshape(values, values.shape[values.ndim - len(shape) :])
    order = [
        *range(position, position + count),
        *range(position),
        *range(position + count, len(shape)),
    ]
    updates = hlo.transpose(hlo.broadcast_to(values, shape), order)
    return hlo.put(x, tensors, axes, updates, "add" if accumulate else None)


def rows_of(
    x: Value, dim: int, index: Value, source: Value
) -> tuple[Value, list[Value], int, Value]:
    axis, x, source = axis_of(x, dim), at_least_1d(x), at_least_1d(source)
    # Tracing lets a source pass that broadcasts, which ATen refuses.
    wanted = hlo.replaced(x.shape, axis, index.numel)
    require(source.ndim == x.ndim, "its source has another rank")
    for given, length in zip(source.shape, wanted, strict=True):
        if not sizes.same(given, length):
            hlo.check(hlo.eq(hlo.as_value(given, hlo.i64), length), "source has the wrong shape")
            require(sizes.symbols_of(given, length), "its source has the wrong shape")
    require(source.dtype.widened is x.dtype.widened, "its source has another dtype")
    rows = hlo.move_axis(cast(source, x.dtype), axis, 0)
    return x, [checked(at_least_1d(index), x.shape[axis])], axis, rows


@rule(aten.index_copy.default)
def index_copy(op: Op, x: Value, dim: int, index: Value, source: Value) -> Value:
    x, indices, axis, rows = rows_of(x, dim, index, source)
    return hlo.reshape(hlo.put(x, indices, [axis], rows), op.shape)


@rule(aten.index_add.default)
def index_add(
    op: Op, x: Value, dim: int, index: Value, source: Value, *, alpha: hlo.Operand
) -> Value:
    x, indices, axis, rows = rows_of(hlo.widen(x), dim, index, source)
    scaled = rows * rounded(alpha, op.dtype)
    scaled = rounded(scaled, op.dtype) if x.ndim == 1 else scaled
    return hlo.reshape(hlo.put(x, indices, [axis], scaled, "add"), op.shape)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(op: Op, x: Value, dim: int, index: Value, value: hlo.Operand) -> Value:
    axis, x = axis_of(x, dim), at_least_1d(x)
    index = checked(at_least_1d(index), x.shape[axis], wraps=True)
    return hlo.reshape(hlo.put(x, [index], [axis], fill_value(value, x.dtype)), op.shape)


@rule(aten.take.default)
def take(op: Op, x: Value, index: Value) -> Value:
    return hlo.take(flat(x), [checked(index, x.numel, wraps=True)], [0])
