"""A write of one row into an argument, as into a static KV cache, in a form that fuses.

XLA may not write to an argument, so it would copy the whole of it first. As a selection, the
write becomes part of each loop that reads the result.
"""

from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value, static
from dynaxla.hlo.shapes import is_spread
from dynaxla.ir import sizes
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.rules.indexing import Indices, checked, rows_of
from dynaxla.lowering.table import Op, rule


def _is_one_row(x: Value, index: Value) -> bool:
    is_one = index.dtype is hlo.i64 and sizes.same_shape(index.shape, [1])
    return is_one and x.op.name == "argument" and x.ndim > 1


def _with_row(x: Value, axis: int, index: Value, row: Value) -> Value:
    return hlo.where(hlo.eq(hlo.iota(x.shape, axis), hlo.reshape(index, [])), row, x)


def without_row(x: Value, axis: int) -> tuple[Value, Value, Value] | None:
    """If `x` is such a selection along `axis`: the value before the write, the index, the row."""
    if x.op.name != "select" or (test := x.op.operands[0].op).name != "compare":
        return None
    positions, index = (operand.op for operand in test.operands)
    is_row = (
        test.attributes["comparison_direction"].member == "EQ"
        and positions.attributes.get("broadcast_dimensions") == (axis,)
        and positions.operands[0].op.name == "iota"
        and positions.operands[0].dtype is hlo.i64
        and positions.operands[0].extent == (x.extent[axis],)
        and index.attributes.get("broadcast_dimensions") == ()
    )
    if not is_row:
        return None
    _, new, before = (operand.labelled(x.shape) for operand in x.op.operands)
    if is_spread(new, axis):
        shape, dims = hlo.replaced(x.shape, axis, 1), new.op.attributes["broadcast_dimensions"]
        row = static.broadcast(new.op.operands[0], shape, dims)
    else:
        row = hlo.narrow(new, axis, index.operands[0], 1)
    return before.labelled(x.shape), index.operands[0], row


@rule(aten.index_copy.default, target="cpu")
def index_copy(op: Op, x: Value, dim: int, index: Value, source: Value) -> Any:
    if not _is_one_row(x, index):
        return NotImplemented
    x, [index], axis, row = rows_of(x, dim, index, source)
    return _with_row(x, axis, index, hlo.move_axis(row, 0, axis))


@rule(aten.index_put.default, target="cpu")
def index_put(op: Op, x: Value, indices: Indices, values: Value, accumulate: bool) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = given[0]
    if len(given) > 1 or accumulate or not _is_one_row(x, index):
        return NotImplemented
    if values.ndim > x.ndim or values.dtype is not x.dtype:
        return NotImplemented
    row = hlo.broadcast_to(values, hlo.replaced(x.shape, axis, 1))
    return _with_row(x, axis, checked(index, x.shape[axis], wraps=True), row)
