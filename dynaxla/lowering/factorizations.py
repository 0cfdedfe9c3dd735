"""Cholesky, LU and triangular solves of unpadded, nonempty buffers, in portable StableHLO.

A target that has library kernels overrides them.
"""

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.hlo.attributes import Enum
from dynaxla.hlo.graph import emit
from dynaxla.hlo.overrides import overridable
from dynaxla.lowering import matrices

# The loop passes over the whole matrix for each column, and LAPACK's blocked LU does not.
_LARGEST_UNBLOCKED_LU = 256


def _cholesky_or_nan(a: Value) -> Value:
    return emit("cholesky", [a], a.shape, a.dtype, {"lower": True})


def _has_failed(factor: Value) -> Value:
    return ~hlo.reduce_min(hlo.real(matrices.diagonal(factor)) > 0, [-1])


def _first_bad_minor(a: Value, failed: Value) -> Value:
    """By bisection, since StableHLO tells only whether there is one. It takes no step if not."""
    extent = hlo.maximum(hlo.iota(a.shape, -1, hlo.i32), hlo.iota(a.shape, -2, hlo.i32))

    def halve(good: Value, bad: Value) -> list[Value]:
        middle = (good + bad + 1) >> 1
        inside = extent < hlo.broadcast_in_dim(middle, a.shape, range(middle.ndim))
        minor = hlo.where(inside, a, matrices.eye(a.shape, a.dtype))
        fails = _has_failed(_cholesky_or_nan(minor))
        return [hlo.where(fails, good, middle), hlo.where(fails, middle, bad)]

    def is_open(good: Value, bad: Value) -> Value:
        return hlo.reduce_max(bad - good > 1, range(good.ndim))

    good = hlo.full(failed.shape, 0, hlo.i32)
    return hlo.loop([good, hlo.where(failed, a.shape[-1], good)], is_open, halve)[1]


@overridable
def cholesky(a: Value) -> tuple[Value, Value]:
    """From the lower triangle and into it, and the first minor that is not positive, or 0."""
    factor = _cholesky_or_nan(a)
    return factor, _first_bad_minor(a, _has_failed(factor))


@overridable
def triangular_solve(a: Value, b: Value, lower: bool, unit: bool) -> Value:
    """`x` such that ``a @ x == b``."""
    attributes = {
        "left_side": True,
        "lower": lower,
        "unit_diagonal": unit,
        "transpose_a": Enum("transpose", "NO_TRANSPOSE"),
    }
    return emit("triangular_solve", [a, b], b.shape, b.dtype, attributes)


@overridable
def lu(a: Value) -> tuple[Value, Value]:
    """Both factors in one matrix, and the row that each step swapped in, counted from 1."""
    steps, row_axis = min(a.extent[-2:]), a.ndim - 2
    require(steps <= _LARGEST_UNBLOCKED_LU, "a matrix this large needs a blocked LU")
    rows, columns = hlo.iota([a.extent[-2], 1], 0, hlo.i32), hlo.iota(a.shape[-1:], 0, hlo.i32)

    def eliminate(k: Value, a: Value, pivots: Value) -> list[Value]:
        column = hlo.narrow(a, a.ndim - 1, k, 1)
        size = hlo.absolute(hlo.real(column)) + hlo.absolute(hlo.imag(column))
        size = hlo.where((rows >= k) & ~hlo.is_nan(size), size, -1)
        is_best = hlo.eq(size, hlo.reduce_max(size, [row_axis], keepdim=True)) & (rows >= k)
        best = hlo.reduce_min(hlo.where(is_best, rows, hlo.i32.highest), [row_axis], keepdim=True)
        top, displaced = hlo.take_along(a, best, row_axis), hlo.narrow(a, row_axis, k, 1)
        a = hlo.where(hlo.eq(rows, k), top, hlo.where(hlo.eq(rows, best), displaced, a))
        pivot = hlo.narrow(top, a.ndim - 1, k, 1)
        scale = hlo.narrow(a, a.ndim - 1, k, 1) / hlo.where(hlo.eq(pivot, 0), 1, pivot)
        reduced = hlo.where(columns > k, a - scale * top, scale)
        pivots = hlo.update_slice(pivots, row_axis, k, hlo.squeeze(best, -1) + 1)
        return [k + 1, hlo.where((rows > k) & (columns >= k), reduced, a), pivots]

    start = [hlo.constant(0, hlo.i32), a, hlo.full([*a.shape[:-2], steps], 0, hlo.i32)]
    _, factors, pivots = hlo.loop(start, lambda k, *_: k < steps, eliminate)
    return factors, pivots
