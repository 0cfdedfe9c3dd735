"""`embedding_bag` and its gradients."""

from dataclasses import dataclass

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.rules.indexing import checked
from dynaxla.lowering.table import Op, rule

SUM, MEAN, MAX = range(3)


@dataclass(frozen=True)
class _Bags:
    of_id: Value
    """The bag of each id."""
    counted: Value
    """The same, but -1, which a scatter drops, where the id is padding or in no bag."""
    sizes: Value


def _bags(ids: Value, offsets: Value, count: Dim, padding_index: Dim) -> _Bags:
    one = hlo.as_value(1, hlo.i64)
    starts = hlo.put(hlo.full(ids.shape, 0, hlo.i64), [offsets], [0], one, "add")
    of_id = hlo.cumulative(starts, 0, "add") - 1
    counted = hlo.where(hlo.eq(ids, padding_index) | (of_id >= count), -1, of_id)
    return _Bags(of_id, counted, hlo.put(hlo.full([count], 0, hlo.i64), [counted], [0], one, "add"))


def _column(vector: Value, dtype: hlo.DType) -> Value:
    return hlo.unsqueeze(hlo.convert(vector, dtype), 1)


def _largest(rows: Value, ids: Value, bags: _Bags) -> tuple[Value, Value]:
    """The maximum of each bag, and the first id that has it. Both are zero for an empty bag."""
    shape, index = [bags.sizes.shape[0], rows.shape[1]], [bags.counted]
    best = hlo.put(hlo.full(shape, rows.dtype.lowest, rows.dtype), index, [0], rows, "maximum")
    wins = hlo.eq(rows, hlo.take(best, index, [0])) | hlo.is_nan(rows)
    places = hlo.where(wins, hlo.iota(rows.shape, 0), hlo.i64.highest)
    first = hlo.put(hlo.full(shape, hlo.i64.highest, hlo.i64), index, [0], places, "minimum")
    is_filled = hlo.unsqueeze(bags.sizes > 0, 1)
    return hlo.where(is_filled, best, 0), hlo.where(is_filled, hlo.take(ids, [first], [0]), 0)


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    op: Op,
    table: Value,
    ids: Value,
    offsets: Value,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding_index: Dim,
) -> list[Value]:
    require(ids.ndim == 1 and table.dtype.is_float, "it needs a vector of ids and a float table")
    ids, offsets = checked(ids, table.shape[0], error=RuntimeError), hlo.convert(offsets, hlo.i64)
    is_first = hlo.eq(hlo.iota(offsets.shape, 0), 0)
    is_valid = hlo.where(is_first, hlo.eq(offsets, 0), (offsets >= 0) & (offsets <= ids.shape[0]))
    hlo.check(is_valid, "offsets must start at 0 and lie within the input")
    bags = _bags(ids, offsets, op.shape[0], padding_index)
    rows = hlo.widen(hlo.take(table, [ids], [0]))
    rows = rows if weights is None else rows * _column(weights, rows.dtype)
    if mode == MAX:
        result, winners = _largest(rows, ids, bags)
    else:
        result = hlo.put(hlo.full(op.shape, 0, rows.dtype), [bags.counted], [0], rows, "add")
        winners = bags.sizes
    if mode == MEAN:
        result = result / _column(hlo.maximum(bags.sizes, 1), rows.dtype)
    counts = bags.sizes
    if mode == SUM:
        # ATen does not count what a sum has no use for.
        counts = winners = hlo.full(counts.shape, 0, counts.dtype)
    by_products = zip((bags.of_id, counts, winners), op.results[1:], strict=True)
    return [result, *(_resized(value, traced.shape[0]) for value, traced in by_products if traced)]


def _resized(x: Value, length: Dim) -> Value:
    """The lengths of the by-products depend on which of its kernels torch would pick."""
    if sizes.same(length, 0):
        return hlo.full([0, *x.shape[1:]], 0, x.dtype)
    return hlo.pad(x, 0, [(0, length - x.shape[0])] + [(0, 0)] * (x.ndim - 1))


@rule(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    op: Op,
    grad: Value,
    ids: Value,
    offsets: Value,
    bag_of_id: Value,
    bag_sizes: Value,
    winners: Value,
    table_rows: Dim,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding_index: Dim,
) -> Value:
    require(not sparse, "the gradient is sparse")
    require(not scale_by_frequency, "ATen's kernels differ in how they scale by frequency")
    grad, ids = hlo.widen(grad), hlo.convert(ids, hlo.i64)
    bags = _bags(ids, offsets, grad.shape[0], padding_index)
    zeros = hlo.full(op.shape, 0, grad.dtype)
    if mode == MAX:
        winners = hlo.where(hlo.unsqueeze(bags.sizes > 0, 1), winners, -1)
        return hlo.put_along(zeros, winners, 0, grad, "add")
    if mode == MEAN:
        grad = grad / _column(hlo.maximum(bags.sizes, 1), grad.dtype)
    rows = hlo.take(grad, [bags.counted], [0])
    rows = rows if weights is None else rows * _column(weights, rows.dtype)
    return hlo.put(zeros, [hlo.where(bags.counted < 0, -1, ids)], [0], rows, "add")


@rule(aten._embedding_bag_per_sample_weights_backward.default)
def weights_backward(
    op: Op,
    grad: Value,
    table: Value,
    ids: Value,
    offsets: Value,
    bag_of_id: Value,
    mode: int,
    padding_index: Dim,
) -> Value:
    bags = _bags(hlo.convert(ids, hlo.i64), offsets, grad.shape[0], padding_index)
    grad, rows = hlo.take(grad, [bags.counted], [0]), hlo.take(table, [ids], [0])
    return hlo.where(bags.counted < 0, 0, hlo.reduce_sum(hlo.widen(grad) * hlo.widen(rows), [1]))
