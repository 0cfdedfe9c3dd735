"""Ops whose size depends on data, once that size has been counted."""

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.table import Op, rule


@rule(aten.nonzero_static)
def nonzero(op: Op, x: Value, *, size: Dim, fill_value: int) -> Value:
    if 0 in x.extent:
        return hlo.full(op.shape, fill_value, hlo.i64)
    hits = hlo.reshape(cast(x, hlo.pred), [x.numel])
    ranks = hlo.where(hits, hlo.cumulative(hlo.convert(hits, hlo.i64), 0, "add") - 1, -1)
    flat = hlo.put(hlo.full([size], -1, hlo.i64), [ranks], [0], hlo.iota(hits.shape, 0))
    rest, coordinates = flat, []
    for length in reversed(x.shape):
        coordinates.append(hlo.where(flat < 0, fill_value, hlo.remainder(rest, length)))
        rest = rest / length
    return hlo.stack(coordinates[::-1], 1)


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(op: Op, repeats: Value, *, output_size: Dim | None) -> Value:
    require(output_size is not None, "the size of its result depends on data")
    repeats = hlo.convert(repeats, hlo.i64)
    hlo.check(repeats >= 0, "repeats can not be negative")
    hlo.check(hlo.eq(hlo.reduce_sum(repeats, [0]), op.shape[0]), "invalid output_size")
    ends = hlo.cumulative(repeats, 0, "add")
    steps = hlo.put(hlo.full(op.shape, 0, hlo.i64), [ends], [0], hlo.full([], 1, hlo.i64), "add")
    return hlo.cumulative(steps, 0, "add")
