"""Cumulative ops."""

import functools
import math

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.lowering.arguments import at_least_1d, aten, axis_of, shaped
from dynaxla.lowering.numerics import log_add_exp
from dynaxla.lowering.rules.reductions import accumulator
from dynaxla.lowering.table import Op, rule


@rule(aten.cumsum.default)
def cumsum(op: Op, x: Value, dim: int) -> Value:
    return hlo.cumulative(accumulator(op, x), dim % x.ndim, "add") if x.ndim else x


@rule(aten.cumprod.default)
def cumprod(op: Op, x: Value, dim: int) -> Value:
    return hlo.cumulative(accumulator(op, x), dim % x.ndim, "multiply") if x.ndim else x


def running_extreme(which: hlo.Combiner, op: Op, x: Value, dim: int) -> list[Value | None]:
    """Among equal values, and among NaNs, the last one wins."""
    require(not x.dtype.is_complex, "complex numbers have no order")
    axis, x = axis_of(x, dim), at_least_1d(x)
    best = hlo.cumulative(x, axis, which)
    records = hlo.where(hlo.eq(x, best) | hlo.is_nan(x), hlo.iota(x.shape, axis), 0)
    return shaped(op, best, hlo.cumulative(records, axis, "maximum"))


rule(aten.cummax.default)(functools.partial(running_extreme, "maximum"))
rule(aten.cummin.default)(functools.partial(running_extreme, "minimum"))


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def log_cumsum_exp(op: Op, x: Value, dim: int) -> Value:
    """Each step doubles the reach of every element."""
    require(x.dtype.is_float, "its operand is not of real floats")
    axis = axis_of(x, dim)
    x = hlo.compact(hlo.widen(at_least_1d(x)), [axis])
    total = x.buffer
    for step in range((x.extent[axis] - 1).bit_length()):
        widths = hlo.replaced([(0, 0)] * x.ndim, axis, (2**step, -(2**step)))
        [total] = hlo.barrier(log_add_exp(total, hlo.pad(total, -math.inf, widths)))
    # Neighbours are summed in different orders, and rounding must not make the total fall.
    total = hlo.cumulative(total, axis, "maximum")
    return hlo.reshape(total.labelled(x.shape), op.shape)
