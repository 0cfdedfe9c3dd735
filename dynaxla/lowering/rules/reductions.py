"""Sums, extrema and moments."""

import functools
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.lowering import numerics
from dynaxla.lowering.arguments import aten, axes_of, count_along
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.table import Op, rule

Dims = Sequence[int] | int | None


def accumulator(op: Op, x: Value) -> Value:
    """`x` in the result's dtype, widened so that a half-precision total does not drift."""
    return hlo.widen(cast(x, op.dtype))


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return hlo.reduce_sum(accumulator(op, x), axes_of(x, dims), keepdim)


@rule(aten.nansum.default)
def sum_of_numbers(op: Op, x: Value, dims: Dims, keepdim: bool) -> Value:
    return sum_(op, hlo.where(hlo.is_nan(x), 0, x), dims, keepdim)


@rule(aten.trace.default)
def trace(op: Op, x: Value) -> Value:
    require(x.dtype is not hlo.pred, "its operand is boolean")
    steps = hlo.iota([sizes.minimum(*x.shape)], 0)
    return sum_(op, hlo.take(x, [steps, steps], [0, 1]))


@rule(aten.mean.default, aten.mean.dim)
def mean(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return numerics.mean(cast(x, op.dtype.widened), axes_of(x, dims), keepdim)


@rule(aten.prod.default, aten.prod.dim_int)
def product(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return hlo.reduce(accumulator(op, x), axes_of(x, dims), "multiply", keepdim)


def _extreme(x: Value, axes: Sequence[int], combiner: hlo.Combiner, keepdim: bool) -> Value:
    require(not x.dtype.is_complex, "complex numbers have no order")
    # Tracing cannot tell whether a size that depends on data is zero.
    if sizes.bounds(count := count_along(x, axes))[0] < 1:
        message = "Expected reduction dim to have non-zero size."
        hlo.check(hlo.as_value(count, hlo.i64) > 0, message, IndexError)
    return hlo.reduce(x, axes, combiner, keepdim)


@rule(aten.amax, aten.max.default)
def maximum(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(x, axes_of(x, dims), "maximum", keepdim)


@rule(aten.amin, aten.min.default)
def minimum(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(x, axes_of(x, dims), "minimum", keepdim)


@rule(aten.aminmax.default)
def both_extremes(op: Op, x: Value, *, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    return minimum(op, x, dim, keepdim), maximum(op, x, dim, keepdim)


def _logical_axes(x: Value, dims: Dims) -> list[int]:
    """Unlike other reductions, these take an empty list to mean no axis."""
    return [] if isinstance(dims, Sequence) and not dims else axes_of(x, dims)


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def any_(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return hlo.reduce_max(cast(x, hlo.pred), _logical_axes(x, dims), keepdim)


@rule(aten.all.default, aten.all.dim, aten.all.dims)
def all_(op: Op, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return hlo.reduce_min(cast(x, hlo.pred), _logical_axes(x, dims), keepdim)


@rule(aten.count_nonzero)
def count_nonzero(op: Op, x: Value, dims: Dims) -> Value:
    return hlo.reduce_sum(cast(cast(x, hlo.pred), hlo.i64), axes_of(x, dims))


def _extreme_with_index(
    which: hlo.Combiner, op: Op, x: Value, dim: int | None, keepdim: bool
) -> tuple[Value, Value]:
    """The maximum or minimum, and its first index. NaN wins."""
    if dim is None or not x.ndim:
        x, dim = hlo.reshape(x, [x.numel]), 0
    best = _extreme(x, [dim], which, True)
    candidates = hlo.where(hlo.eq(x, best) | hlo.is_nan(x), hlo.iota(x.shape, dim), hlo.i64.highest)
    return hlo.reshape(best, op.shape), hlo.reshape(hlo.reduce_min(candidates, [dim]), op.shape)


def index_of_extreme(
    which: hlo.Combiner, op: Op, x: Value, dim: int | None, keepdim: bool
) -> Value:
    return _extreme_with_index(which, op, x, dim, keepdim)[1]


rule(aten.max.dim)(functools.partial(_extreme_with_index, "maximum"))
rule(aten.min.dim)(functools.partial(_extreme_with_index, "minimum"))
rule(aten.argmax)(functools.partial(index_of_extreme, "maximum"))
rule(aten.argmin)(functools.partial(index_of_extreme, "minimum"))


def _variance_and_mean(
    x: Value, dims: Dims, correction: hlo.Operand | None, keepdim: bool
) -> tuple[Value, Value]:
    x, axes = hlo.widen(x), axes_of(x, dims)
    centred = x - numerics.mean(x, axes, keepdim=True)
    squares = hlo.reduce_sum(hlo.real(centred * hlo.conjugate(centred)), axes, keepdim)
    count = hlo.as_value(count_along(x, axes), squares.dtype)
    freedom = hlo.maximum(count - cast(1 if correction is None else correction, count.dtype), 0)
    return numerics.true_divide(squares, freedom), numerics.mean(x, axes, keepdim)


@rule(aten.var.correction, aten.var_mean.correction)
def variance(
    op: Op, x: Value, dims: Dims, *, correction: hlo.Operand | None, keepdim: bool
) -> list[Value]:
    return list(_variance_and_mean(x, dims, correction, keepdim))[: len(op.results)]


@rule(aten.std.correction, aten.std_mean.correction)
def standard_deviation(
    op: Op, x: Value, dims: Dims, *, correction: hlo.Operand | None, keepdim: bool
) -> list[Value]:
    squared, *mean = variance(op, x, dims, correction=correction, keepdim=keepdim)
    return [hlo.sqrt(squared), *mean]
