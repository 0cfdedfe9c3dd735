"""The sums of `embedding_bag`, straight from the table."""

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim, Shape
from dynaxla.lowering.rules import bags
from dynaxla.targets.cpu.native_loops import element, for_range, natively, read, write


@bags.table_for_loop.on("cpu")
def no_more_than_needed(table: Value, ids: Value) -> tuple[Value, Value]:
    """XLA:CPU converts all of a bfloat16 operand of a loop to float32 first."""
    if table.dtype is not hlo.bf16:
        return table, ids
    if ids.extent[0] >= table.extent[0]:
        return hlo.widen(table), ids
    ids = hlo.compact(ids, [0])
    return hlo.widen(hlo.take(table, [ids], [0])), hlo.iota(ids.shape, 0)


@bags.sums.on("cpu")
def sums_by_loops(
    shape: Shape, table: Value, ids: Value, offsets: Value, weights: Value | None, skipped: Dim
) -> Value:
    if 0 in (*table.extent, *ids.extent):
        return hlo.full(shape, 0, table.dtype)
    ids, count = hlo.compact(ids, [0]), shape[0]
    table, sources = bags.table_for_loop(hlo.compact(table, [0, 1]), ids)
    starts, ends = (bound.buffer for bound in bags.bounds(ids, offsets))
    # With `include_last_offset` there is one more offset than there are bags.
    dtype, shape = table.dtype.widened, (hlo.compact(offsets, [0]).shape[0], table.shape[1])
    factors = None if weights is None else hlo.conform(hlo.widen(weights), ids.shape).buffer
    width = table.extent[1]
    skipped_id = hlo.size_value(skipped) if bags.skips_ids(skipped) else None

    def add_row(i: Value, total: Value) -> list[Value]:
        row = hlo.widen(read(table.buffer, [element(sources.buffer, i), 0], [1, width]))
        if factors is not None:
            row = row * element(factors, i)
        if skipped_id is not None:
            row = hlo.where(hlo.eq(element(ids.buffer, i), skipped_id), 0, row)
        return [total + row]

    def sum_bag(bag: Value, out: Value) -> list[Value]:
        zeros = hlo.full([1, width], 0, dtype)
        [total] = for_range(element(starts, bag), element(ends, bag), 1, [zeros], add_row)
        return [write(out, [bag, 0], total)]

    def sum_bags() -> list[Value]:
        return for_range(0, starts.extent[0], 1, [hlo.full(shape, 0, dtype).buffer], sum_bag)

    [out] = natively(sum_bags)
    return hlo.narrow(out.labelled(shape), 0, 0, count)
