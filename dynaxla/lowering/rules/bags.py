"""`embedding_bag` and its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim, Shape
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.rules.indexing import checked
from dynaxla.lowering.table import Op, rule

SUM, MEAN, MAX = range(3)

# XLA stores the rows that a scatter adds. This many elements of them stay in the cache.
_CHUNK = 2**15


@dataclass(frozen=True)
class _Bags:
    of_id: Value
    """The bag of each id."""
    counted: Value
    """The same, but -1, which a scatter drops, where the id is padding or in no bag."""
    sizes: Value


def skips_ids(padding_index: Dim) -> bool:
    return sizes.bounds(padding_index)[1] >= 0


def bounds(ids: Value, offsets: Value) -> tuple[Value, Value]:
    """Where the bag of each offset starts and ends; within `ids`, whatever the offsets hold."""
    length = hlo.size_value(ids.shape[0])
    starts = hlo.clamp(hlo.convert(hlo.compact(offsets, [0]), hlo.i64), 0, length)
    if 0 in starts.extent:
        return starts, starts
    starts = hlo.mask(starts, [0], length)
    return starts, hlo.pad(starts.buffer, length, [(-1, 1)]).labelled(starts.shape)


@hlo.overridable
def table_for_loop(table: Value, ids: Value) -> tuple[Value, Value]:
    """A table, and the row of it for each id, in the form in which a loop reads them best."""
    return table, ids


def _bags(ids: Value, offsets: Value, count: Dim, padding_index: Dim) -> _Bags:
    one = hlo.as_value(1, hlo.i64)
    starts = hlo.put(hlo.full(ids.shape, 0, hlo.i64), [offsets], [0], one, "add")
    of_id = hlo.cumulative(starts, 0, "add") - 1
    counted = hlo.where(hlo.eq(ids, padding_index) | (of_id >= count), -1, of_id)
    if skips_ids(padding_index):
        lengths = hlo.put(hlo.full([count], 0, hlo.i64), [counted], [0], one, "add")
    else:
        firsts, ends = bounds(ids, offsets)
        lengths = hlo.narrow(hlo.maximum(ends - firsts, 0), 0, 0, count)
    return _Bags(of_id, counted, lengths)


def _column(vector: Value, dtype: hlo.DType) -> Value:
    return hlo.unsqueeze(hlo.convert(vector, dtype), 1)


def _in_chunks(step: Callable[..., Value], total: Value, vectors: Sequence[Value]) -> Value:
    """``step(total, *vectors)``, a few ids at a time. The first vector is -1 for ids to skip."""
    vectors = [hlo.compact(x, [0]) for x in hlo.broadcast_all(*vectors)]
    length, chunk = vectors[0].extent[0], max(_CHUNK // max(total.extent[1], 1), 1)
    if length <= chunk:
        return step(total, *vectors)
    vectors = [hlo.pad(hlo.mask(x, [0], -1).buffer, -1, [(0, -length % chunk)]) for x in vectors]

    def advance(start: Value, total: Value) -> list[Value]:
        return [start + chunk, step(total, *(hlo.narrow(x, 0, start, chunk) for x in vectors))]

    return hlo.loop([hlo.as_value(0, hlo.i64), total], lambda start, _: start < length, advance)[1]


def _add_rows(
    shape: Shape, targets: Value, table: Value, sources: Value, weights: Value | None
) -> Value:
    """Add up weighted rows of `table`. A target of -1 is dropped."""

    def add(total: Value, targets: Value, sources: Value, weights: Value | None = None) -> Value:
        rows = hlo.widen(hlo.take(table, [sources], [0]))
        rows = rows if weights is None else rows * _column(weights, rows.dtype)
        return hlo.put(total, [targets], [0], rows, "add")

    vectors = [targets, sources] if weights is None else [targets, sources, weights]
    return _in_chunks(add, hlo.full(shape, 0, table.dtype.widened), vectors)


@hlo.overridable
def sums(
    shape: Shape, table: Value, ids: Value, offsets: Value, weights: Value | None, skipped: Dim
) -> Value:
    return _add_rows(shape, _bags(ids, offsets, shape[0], skipped).counted, table, ids, weights)


def _largest(shape: Shape, table: Value, ids: Value, bags: _Bags) -> tuple[Value, Value]:
    """The maximum of each bag, and the first id that has it. Both are zero for an empty bag."""
    dtype, never = table.dtype.widened, hlo.i64.highest
    table, sources = table_for_loop(table, ids)

    def raise_to(best: Value, bag: Value, ids: Value) -> Value:
        return hlo.put(best, [bag], [0], hlo.widen(hlo.take(table, [ids], [0])), "maximum")

    best = _in_chunks(raise_to, hlo.full(shape, dtype.lowest, dtype), [bags.counted, sources])

    def find(first: Value, bag: Value, ids: Value, places: Value) -> Value:
        rows = hlo.widen(hlo.take(table, [ids], [0]))
        wins = hlo.eq(rows, hlo.take(best, [bag], [0])) | hlo.is_nan(rows)
        return hlo.put(
            first, [bag], [0], hlo.where(wins, hlo.unsqueeze(places, 1), never), "minimum"
        )

    vectors = [bags.counted, sources, hlo.iota(ids.shape, 0)]
    first = _in_chunks(find, hlo.full(shape, never, hlo.i64), vectors)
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
    if mode == MAX:
        result, winners = _largest(op.shape, table, ids, bags)
    else:
        result, winners = sums(op.shape, table, ids, offsets, weights, padding_index), bags.sizes
    if mode == MEAN:
        result = result / _column(hlo.maximum(bags.sizes, 1), result.dtype)
    counts = bags.sizes
    if mode == SUM:
        # For a plain sum, ATen leaves the sizes of the bags uncounted.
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
    if mode == MAX:
        winners = hlo.where(hlo.unsqueeze(bags.sizes > 0, 1), winners, -1)
        return hlo.put_along(hlo.full(op.shape, 0, grad.dtype), winners, 0, grad, "add")
    if mode == MEAN:
        grad = grad / _column(hlo.maximum(bags.sizes, 1), grad.dtype)
    return _add_rows(op.shape, hlo.where(bags.counted < 0, -1, ids), grad, bags.counted, weights)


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
