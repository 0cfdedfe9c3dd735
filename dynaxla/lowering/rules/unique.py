"""`unique` and `bincount`, whose lengths depend on data.

`passes.data_dependent` puts the two functions here into the Plan, to learn those lengths.
"""

import torch

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten, flat
from dynaxla.lowering.rules.sorting import argsort
from dynaxla.lowering.table import Op, rule


def unique_padded(
    x: torch.Tensor, dim: int | None, consecutive: bool, with_inverse: bool
) -> list[torch.Tensor]:
    """The distinct elements or slices, the inverse, the counts, and how many there are.

    The first and the third go on with zeros, up to the most that there could be.
    """
    function = torch.unique_consecutive if consecutive else torch.unique
    values, inverse, counts = function(x, return_inverse=True, return_counts=True, dim=dim)
    padded = x.new_zeros(x.numel() if dim is None else x.shape)
    padded.narrow(dim or 0, 0, len(counts)).copy_(values)
    missing = padded.shape[dim or 0] - len(counts)
    padded_counts = torch.nn.functional.pad(counts, (0, missing))
    inverse = inverse.contiguous() if with_inverse else inverse.new_zeros(0)
    return [padded, inverse, padded_counts, counts.new_tensor(len(counts))]


def _lexicographic_order(rows: Value) -> Value:
    """One stable sort for each column, from the last to the first."""

    def by_column(column: Value, order: Value) -> list[Value]:
        keys = hlo.take(hlo.squeeze(hlo.narrow(rows, 1, column, 1), 1), [order], [0])
        return [column - 1, hlo.take(order, [argsort(keys, 0)], [0])]

    if sizes.same(rows.shape[1], 1):
        return argsort(hlo.squeeze(rows, 1), 0)
    start = [hlo.as_value(rows.shape[1] - 1, hlo.i64), hlo.iota(rows.shape[:1], 0)]
    return hlo.loop(start, lambda column, _: column >= 0, by_column)[1]


def _sorted_integers(x: Value) -> Value:
    """Sort the values alone: without their positions, XLA's sort is several times faster."""
    keys = hlo.mask(x, [0], x.dtype.highest).buffer
    return hlo.sort([keys], 0, lambda a, b: a < b)[0].labelled(x.shape)


@rule(unique_padded)
def unique(op: Op, x: Value, dim: int | None, consecutive: bool, with_inverse: bool) -> list[Value]:
    slices = hlo.compact(flat(x) if dim is None else hlo.move_axis(x, dim, 0), [0])
    length, *rest = slices.shape
    rows = hlo.reshape(slices, [length, sizes.numel(rest)])
    order = positions = hlo.iota(rows.shape[:1], 0)
    if not consecutive and dim is None and x.dtype.is_integer and not with_inverse:
        rows = hlo.unsqueeze(_sorted_integers(slices), 1)
    elif not consecutive:
        order = _lexicographic_order(rows)
        rows = hlo.take(rows, [order], [0])
    differs = hlo.reduce_max(hlo.ne(rows, hlo.take(rows, [positions - 1], [0])), [1])
    starts = differs | hlo.eq(positions, 0)
    group = hlo.cumulative(hlo.convert(starts, hlo.i64), 0, "add") - 1
    zeros = hlo.full(group.shape, 0, hlo.i64)
    values = hlo.put(hlo.full(rows.shape, 0, x.dtype), [hlo.where(starts, group, -1)], [0], rows)
    inverse = hlo.reshape(hlo.put(zeros, [order], [0], group), x.shape if dim is None else [length])
    return [
        hlo.move_axis(hlo.reshape(values, slices.shape), 0, dim or 0),
        inverse if with_inverse else hlo.full([0], 0, hlo.i64),
        hlo.put(zeros, [group], [0], hlo.constant(1, hlo.i64), "add"),
        hlo.reduce_sum(hlo.convert(starts, hlo.i64), [0]),
    ]


def number_of_bins(x: torch.Tensor, fewest: int) -> torch.Tensor:
    return x.new_tensor(len(torch.bincount(x, minlength=fewest)), dtype=torch.int64)


def _require_bins(x: Value) -> None:
    require(x.ndim == 1 and x.dtype.is_integer, "its operand is not a vector of integers")
    hlo.check(x >= 0, "bincount only supports 1-d non-negative integral inputs.")


@rule(number_of_bins)
def count_bins(op: Op, x: Value, fewest: Dim | Value) -> Value:
    _require_bins(x)
    fewest = hlo.as_value(fewest, hlo.i64)
    hlo.check(fewest >= 0, "minlength should be >= 0")
    return hlo.maximum(hlo.reduce_max(hlo.convert(x, hlo.i64) + 1, [0]), fewest)


@rule(aten.bincount.default)
def bincount(op: Op, x: Value, weights: Value | None, fewest: Dim) -> Value:
    _require_bins(x)
    require(weights is None, "it has weights, which tracing should have taken away")
    return hlo.put(hlo.full(op.shape, 0, op.dtype), [x], [0], hlo.constant(1, op.dtype), "add")
