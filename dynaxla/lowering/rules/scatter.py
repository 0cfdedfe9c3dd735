"""Element-wise scatters, and scatters that reduce."""

from collections.abc import Callable, Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import at_least_1d, aten, axis_of, flat
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.promotion import cast, fill_value
from dynaxla.lowering.rules.arithmetic import floor_divide
from dynaxla.lowering.rules.indexing import checked, covered_by, rows_of
from dynaxla.lowering.table import Op, rule

_COMBINERS: dict[str, hlo.Combiner] = {
    "sum": "add",
    "mean": "add",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def scatter_into(
    x: Value, dim: int, index: Value, source: hlo.Operand, combiner: hlo.Combiner | None
) -> Value:
    if 0 in index.extent:
        return x
    shape, axis = x.shape, axis_of(x, dim)
    x, index, source = at_least_1d(x), at_least_1d(index), fill_value(source, x.dtype)
    index = checked(index, x.shape[axis], error=RuntimeError)
    source = covered_by(source, index, None) if source.ndim else source
    # An index smaller than `x` is extended with positions that are dropped.
    widths = [(0, 0 if a == axis else x.shape[a] - index.shape[a]) for a in range(x.ndim)]
    source = hlo.pad(hlo.broadcast_to(source, index.shape), 0, widths)
    return hlo.reshape(hlo.put_along(x, hlo.pad(index, -1, widths), axis, source, combiner), shape)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    op: Op,
    x: Value,
    dim: int,
    index: Value,
    source: hlo.Operand,
    *,
    reduce: hlo.Combiner | None = None,
) -> Value:
    return scatter_into(x, dim, index, source, reduce)


@rule(aten.scatter_add.default)
def scatter_add(op: Op, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_into(hlo.widen(x), dim, index, source, "add")


def _reduce_into(
    x: Value,
    source: Value,
    write: Callable[[Value, Value, hlo.Combiner | None], Value],
    reduction: str,
    include_self: bool,
) -> Value:
    """`write` scatters a source, or one scalar, into a tensor like `x`."""
    require(reduction in _COMBINERS, "its reduction is unknown")
    require(not x.dtype.is_complex or reduction[0] != "a", "complex numbers have no order")
    x, combiner = hlo.widen(x), _COMBINERS[reduction]
    start = x if include_self else write(x, hlo.identity(combiner, x.dtype), None)
    total = write(start, source, combiner)
    if reduction != "mean":
        return total
    counts = write(hlo.full(x.shape, int(include_self), hlo.i64), hlo.as_value(1, hlo.i64), "add")
    counts = cast(hlo.maximum(counts, 1), x.dtype)
    return floor_divide(total, counts) if x.dtype.is_integer else true_divide(total, counts)


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    op: Op, x: Value, dim: int, index: Value, source: Value, reduction: str, *, include_self: bool
) -> Value:
    def write(target: Value, values: Value, combiner: hlo.Combiner | None) -> Value:
        return scatter_into(target, dim, index, values, combiner)

    require(x.dtype is not hlo.pred or reduction != "mean", "booleans have no mean")
    return _reduce_into(x, source, write, reduction, include_self)


@rule(aten.index_reduce.default)
def index_reduce(
    op: Op, x: Value, dim: int, index: Value, source: Value, reduction: str, *, include_self: bool
) -> Value:
    require(reduction != "sum" and x.dtype.kind not in ("bool", "complex"), "ATen refuses it")
    x, indices, axis, rows = rows_of(hlo.widen(x), dim, index, source)

    def write(target: Value, values: Value, combiner: hlo.Combiner | None) -> Value:
        return hlo.put(target, indices, [axis], values, combiner)

    return hlo.reshape(_reduce_into(x, rows, write, reduction, include_self), op.shape)


@rule(aten.put.default)
def put(op: Op, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    require(index.dtype is hlo.i64 and source.dtype is x.dtype, "an operand has the wrong dtype")
    require(sizes.same(index.numel, source.numel), "its index and source may differ in size")
    index = checked(flat(index), x.numel, wraps=True)
    written = hlo.put(flat(x), [index], [0], flat(source), "add" if accumulate else None)
    return hlo.reshape(written, op.shape)


def _ranks(mask: Value) -> Value:
    """For each element of a flat mask, how many true ones precede it."""
    return hlo.cumulative(hlo.convert(mask, hlo.i64), 0, "add") - 1


@rule(aten.masked_scatter.default)
def masked_scatter(op: Op, x: Value, mask: Value, source: Value) -> Value:
    require(mask.dtype is hlo.pred and source.dtype is x.dtype, "an operand has the wrong dtype")
    x, mask = (flat(hlo.broadcast_to(value, op.shape)) for value in (x, mask))
    ranks = _ranks(mask)
    hlo.check(ranks < source.numel, "Number of elements of source < number of ones in mask")
    return hlo.reshape(hlo.where(mask, hlo.take(flat(source), [ranks], [0]), x), op.shape)


@rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(op: Op, grad: Value, mask: Value, shape: Sequence[Dim]) -> Value:
    grad, mask = map(flat, hlo.broadcast_all(grad, mask))
    zeros = hlo.full([sizes.numel(op.shape)], 0, grad.dtype)
    return hlo.reshape(hlo.put(zeros, [hlo.where(mask, _ranks(mask), -1)], [0], grad), op.shape)


@rule(aten.histc.default)
def histogram(op: Op, x: Value, bins: int, low: hlo.Operand, high: hlo.Operand) -> Value:
    require(x.dtype in (hlo.f32, hlo.f64), "it needs float32 or float64")
    if 0 in x.extent:
        return hlo.full(op.shape, 0, op.dtype)
    x, low, high = flat(x), cast(low, x.dtype), cast(high, x.dtype)
    is_open = hlo.eq(low, high)
    low = hlo.where(is_open, hlo.reduce_min(x, [0]), low)
    high = hlo.where(is_open, hlo.reduce_max(x, [0]), high)
    margin = cast(hlo.eq(low, high), x.dtype)
    low, high = low - margin, high + margin
    hlo.check(hlo.is_finite(low) & hlo.is_finite(high) & (low < high), "the range is not valid")
    position = hlo.convert(true_divide((x - low) * bins, high - low), hlo.i64)
    position = hlo.where((x >= low) & (x <= high), hlo.minimum(position, bins - 1), -1)
    return hlo.put(hlo.full(op.shape, 0, hlo.i64), [position], [0], hlo.as_value(1, hlo.i64), "add")
