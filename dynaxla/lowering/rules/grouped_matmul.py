"""Products in which each run of rows has a matrix of its own, as in a mixture of experts.

The runs depend on data. A loop walks each in tiles of a fixed height, so the work follows the
number of rows, not rows times groups, and the matrix of an empty group is never read.
"""

from collections.abc import Callable
from typing import Any

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.rules.matmul import contract
from dynaxla.lowering.table import Op, rule

# With this many rows in a tile, its matmul takes far longer than fetching its group's matrix.
_TALLEST_TILE = 256

Step = Callable[[Value, Value, Value, Value], Value]
"""Its arguments: the result so far, a group, a tile's rows, and which of those are in the group."""


def _over_tiles(offsets: Value, length: Dim, initial: Value, step: Step) -> Value:
    """Group `g` has the rows ``offsets[g - 1] : offsets[g]`` of `length`, as a slice means it."""
    # Groups are padded to whole tiles. Tiles as tall as an average group at most double the work.
    height = max(min(-(-hlo.capacity(length) // max(offsets.extent[0], 1)), _TALLEST_TILE), 1)
    ends = hlo.convert(offsets, hlo.i64)
    ends = hlo.clamp(hlo.where(ends < 0, ends + length, ends), 0, length)

    def next_group(group: Value, start: Value, result: Value) -> list[Value]:
        end = hlo.take(ends, [group], [0])

        def next_tile(first: Value, result: Value) -> list[Value]:
            rows = hlo.iota([height], 0) + first
            return [first + height, step(result, group, rows, rows < end)]

        _, result = hlo.loop([start, result], lambda first, _: first < end, next_tile)
        return [group + 1, end, result]

    zero = hlo.as_value(0, hlo.i64)
    return hlo.loop([zero, zero, initial], lambda group, *_: group < ends.shape[0], next_group)[-1]


def _grouped_rows(a: Value, matrices: Value, offsets: Value) -> Value:
    """Eager leaves the rows beyond the last offset uninitialized; here they are zero."""

    def step(result: Value, group: Value, rows: Value, inside: Value) -> Value:
        matrix = hlo.narrow(matrices, 0, group, 1)
        product = hlo.squeeze(contract("ik,gkj->gij", hlo.take(a, [rows], [0]), matrix), 0)
        return hlo.put(result, [hlo.where(inside, rows, -1)], [0], cast(product, a.dtype))

    zeros = hlo.full([a.shape[0], matrices.shape[2]], 0, a.dtype)
    return _over_tiles(offsets, a.shape[0], zeros, step)


def _grouped_sums(a: Value, b: Value, offsets: Value) -> Value:
    """The groups divide the contracted axis, as in the gradient of the matrices."""
    operands = hlo.transpose(a, [1, 0]), b

    def step(result: Value, group: Value, rows: Value, inside: Value) -> Value:
        tiles = [hlo.where(hlo.unsqueeze(inside, 1), hlo.take(x, [rows], [0]), 0) for x in operands]
        total = hlo.narrow(result, 0, group, 1) + contract("ki,kj->ij", *tiles)
        return hlo.update_slice(result, 0, group, total)

    zeros = hlo.full([offsets.shape[0], a.shape[0], b.shape[1]], 0, a.dtype.widened)
    return _over_tiles(offsets, b.shape[0], zeros, step)


@rule("aten._grouped_mm.default")
def grouped_matmul(
    op: Op, a: Value, b: Value, offsets: Value | None, bias: Value | None, *out_dtype: Any
) -> Value:
    require(bias is None and a.dtype is b.dtype, "it has a bias or mixed dtypes")
    if offsets is None:
        return contract("bik,bkj->bij", a, b)
    if b.ndim == 3:
        return _grouped_rows(a, b, offsets)
    if a.ndim == 3:
        swapped = _grouped_rows(hlo.transpose(b, [1, 0]), hlo.transpose(a, [0, 2, 1]), offsets)
        return hlo.transpose(swapped, [1, 0])
    require(sizes.same(a.shape[1], b.shape[0]), "its contracted axes differ in length")
    return _grouped_sums(a, b, offsets)
