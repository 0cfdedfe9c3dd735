"""Sorting, order statistics and binary search. NaN is the largest value, as in torch."""

import math

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Operand, Value
from dynaxla.hlo.graph import emit_many
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import at_least_1d, aten, axis_of
from dynaxla.lowering.numerics import bits_of
from dynaxla.lowering.promotion import cast, common
from dynaxla.lowering.table import Op, rule

Pair = tuple[Value, Value]

_MOST_COMPARISONS_FOR_ISIN = 256


def _sort_key(x: Value) -> Value:
    """Signed integers in the order of `x`, with both zeros equal, and all NaNs."""
    require(not x.dtype.is_complex, "complex numbers have no order")
    if not x.dtype.is_float:
        signed = hlo.i64 if x.dtype.bits == 64 else hlo.i32
        key = hlo.convert(x, signed)
        return key ^ signed.lowest if x.dtype in (hlo.u32, hlo.u64) else key
    bits = bits_of(hlo.widen(x))
    magnitude = bits & bits.dtype.highest
    return hlo.where(hlo.is_nan(x), bits.dtype.highest, hlo.where(bits < 0, -magnitude, magnitude))


def argsort(x: Value, axis: int, descending: bool = False) -> Value:
    return order_of_keys(hlo.compact(~_sort_key(x) if descending else _sort_key(x), [axis]), axis)


@hlo.overridable
def order_of_keys(key: Value, axis: int) -> Value:
    """The positions in a stable sort of int32 or int64 keys."""
    positions = hlo.iota(key.shape, axis)
    if key.dtype is hlo.i64 or key.extent[axis] >= 2**31:
        return hlo.sort([key, positions], axis, lambda a, b, *_: a < b)[1]
    # XLA sorts a single operand by `<` several times faster than anything else.
    packed = hlo.mask((hlo.convert(key, hlo.i64) << 32) | positions, [axis], hlo.i64.highest)
    [ordered] = hlo.sort([packed.buffer], axis, lambda a, b: a < b)
    return ordered.labelled(packed.shape) & 0xFFFFFFFF


@hlo.overridable
def position_of_rank(key: Value, rank: Value, axis: int) -> Value:
    """Where the element lies that `order_of_keys` gives this rank."""
    rank = hlo.broadcast_to(rank, hlo.replaced(key.shape, axis, 1))
    return hlo.take_along(order_of_keys(key, axis), rank, axis)


def _ranked(op: Op, x: Value, rank: Value, axis: int) -> Pair:
    return _with_values(
        op, x, axis, position_of_rank(hlo.compact(_sort_key(x), [axis]), rank, axis)
    )


def top_positions(x: Value, axis: int, k: Dim, largest: bool = True) -> Value:
    if x.dtype.widened is not hlo.f32 or not isinstance(k, int) or k > x.extent[axis]:
        return hlo.narrow(argsort(x, axis, largest), axis, 0, k)
    # XLA ranks by bits, so a NaN with the sign bit comes last.
    x = hlo.compact(hlo.move_axis(hlo.widen(x), axis, -1), [x.ndim - 1])
    key = hlo.where(hlo.is_nan(x), math.nan if largest else -math.nan, x if largest else -x)
    key = hlo.mask(key, [x.ndim - 1], -math.nan)
    shape = [*key.shape[:-1], k]
    types = [(shape, hlo.f32), (shape, hlo.i32)]
    positions = emit_many("chlo.top_k", [key], types, {"k": k})[1]
    return hlo.convert(hlo.move_axis(positions, -1, axis), hlo.i64)


def _with_values(op: Op, x: Value, axis: int, positions: Value) -> Pair:
    values = hlo.take_along(x, positions, axis)
    return hlo.reshape(values, op.shape), hlo.reshape(positions, op.shape)


def _require_rare_ties(x: Value) -> None:
    reason = "integers often tie, and ATen's choice among equal ones follows no rule"
    require(x.dtype.is_float, reason)


@rule(aten.sort.default)
def sort(op: Op, x: Value, dim: int, descending: bool) -> Pair:
    axis, x = axis_of(x, dim), at_least_1d(x)
    return _with_values(op, x, axis, argsort(x, axis, descending))


@rule(aten.sort.stable)
def stable_sort(op: Op, x: Value, *, stable: bool | None, dim: int, descending: bool) -> Pair:
    return sort(op, x, dim, descending)


@rule(aten.topk.default)
def top_k(op: Op, x: Value, k: Dim, dim: int, largest: bool, in_order: bool) -> Pair:
    _require_rare_ties(x)
    axis, x = axis_of(x, dim), at_least_1d(x)
    return _with_values(op, x, axis, top_positions(x, axis, k if op.shape else 1, largest))


@rule(aten.kthvalue.default)
def kth_value(op: Op, x: Value, k: Dim, dim: int, keepdim: bool) -> Pair:
    _require_rare_ties(x)
    axis, x = axis_of(x, dim), at_least_1d(x)
    rank = hlo.as_value(k, hlo.i64) - 1
    hlo.check((rank >= 0) & (rank < x.shape[axis]), "kthvalue(): selected number k out of range")
    return _ranked(op, x, rank, axis)


def _median(op: Op, x: Value, dim: int | None, skips_nan: bool) -> list[Value]:
    require(0 not in x.extent and x.dtype is not hlo.pred, "its operand is empty or boolean")
    x = hlo.reshape(x, [x.numel]) if dim is None else at_least_1d(x)
    axis = axis_of(x, dim or 0)
    length = hlo.as_value(x.shape[axis], hlo.i64)
    numbers = hlo.reduce_sum(hlo.convert(~hlo.is_nan(x), hlo.i64), [axis], keepdim=True)
    if skips_nan:
        rank = (hlo.where(numbers > 0, numbers, length) - 1) >> 1
    else:
        rank = hlo.where(numbers < length, numbers, (length - 1) >> 1)
    return list(_ranked(op, x, rank, axis))[: len(op.results)]


@rule(aten.median.default, aten.median.dim)
def median(op: Op, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return _median(op, x, dim, skips_nan=False)


@rule(aten.nanmedian.default, aten.nanmedian.dim)
def nan_median(op: Op, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return _median(op, x, dim, skips_nan=True)


@rule(aten.mode.default)
def mode(op: Op, x: Value, dim: int, keepdim: bool) -> Pair:
    _require_rare_ties(x)
    require(0 not in x.extent, "its operand is empty")
    axis, x = axis_of(x, dim), at_least_1d(x)
    order = argsort(x, axis)
    ordered, ranks = hlo.take_along(x, order, axis), hlo.iota(order.shape, axis)
    starts_run = hlo.ne(ordered, hlo.take_along(ordered, ranks - 1, axis))
    runs = ranks - hlo.cumulative(hlo.where(starts_run, ranks, 0), axis, "maximum")
    is_longest = hlo.eq(runs, hlo.reduce_max(runs, [axis], keepdim=True))
    rank = hlo.reduce_min(hlo.where(is_longest, ranks, hlo.i64.highest), [axis], keepdim=True)
    return _with_values(op, x, axis, hlo.take_along(order, rank, axis))


def search(ordered: Value, values: Value, right: bool) -> Value:
    """Where `values` belong along the last axis of `ordered`, by torch's very bisection."""
    shape = values.shape
    low, high = hlo.full(shape, 0, hlo.i64), hlo.full(shape, ordered.shape[-1], hlo.i64)

    def halve(steps: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) >> 1
        if ordered.ndim == 1:
            found = hlo.take(ordered, [middle], [0])
        else:
            found = hlo.take_along(ordered, middle, ordered.ndim - 1)
        is_beyond = ~(found > values if right else found >= values) & (low < high)
        return [
            steps - 1,
            hlo.where(is_beyond, middle + 1, low),
            hlo.where(is_beyond, high, middle),
        ]

    steps = hlo.as_value(ordered.extent[-1].bit_length(), hlo.i32)
    return hlo.loop([steps, low, high], lambda steps, *_: steps > 0, halve)[1]


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search_sorted(
    op: Op,
    ordered: Value,
    values: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = common(ordered, values)
    require(side in (None, "right") or (side == "left" and not right), "`side` is not valid")
    require(ordered.ndim and dtype.kind not in ("bool", "complex"), "its operands have no order")
    if sorter is not None:
        require(sorter.dtype is hlo.i64, "the sorter is not int64")
        hlo.check((sorter >= 0) & (sorter < ordered.shape[-1]), "sorter index out of range")
        ordered = hlo.take_along(ordered, sorter, ordered.ndim - 1)
    return search(cast(ordered, dtype), cast(values, dtype), right or side == "right")


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(op: Op, x: Operand, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    require(boundaries.ndim == 1, "the boundaries are not a vector")
    return search_sorted(op, boundaries, x, out_int32=out_int32, right=right)


@rule(aten.isin)
def is_in(op: Op, x: Operand, tests: Operand, *, assume_unique: bool, invert: bool) -> Value:
    dtype = common(x, tests)
    require(dtype.kind not in ("bool", "complex"), "its operands have no order")
    x, tests = cast(x, dtype), cast(tests, dtype)
    tests = hlo.reshape(tests, [sizes.numel(tests.shape)])
    if tests.extent[0] <= _MOST_COMPARISONS_FOR_ISIN:
        found = hlo.reduce_max(hlo.eq(hlo.unsqueeze(x, -1), tests), [x.ndim])
    else:
        tests = hlo.take(tests, [argsort(tests, 0)], [0])
        position = search(_sort_key(tests), _sort_key(x), right=False)
        found = hlo.eq(hlo.take(tests, [position], [0]), x) & (position < tests.shape[0])
    return ~found if invert else found
