"""Sorting and selection without XLA:CPU's comparison sort, which is slow on two operands."""

import math

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.lowering.rules import sorting
from dynaxla.lowering.storing import fused_sum, stored
from dynaxla.targets.cpu.native_loops import element, for_range, natively, with_element

# Below this, the forms here save less than they cost to compile.
_FEWEST_ELEMENTS = 8192
# Up to this row length, comparing every pair in vector registers beats six or more radix passes.
_LONGEST_FOR_ALL_PAIRS = 128
# The portable rule packs a 32-bit key and its position into one operand: as fast on shorter rows.
_SHORTEST_FOR_RADIX_32 = 2048
# A histogram of 2**11 buckets stays in the first-level cache.
_MOST_DIGIT_BITS = 11
# Counting within a shorter row does not fill the vector registers.
_SHORTEST_FOR_BISECTION = 64


def _suits(key: Value) -> bool:
    return _FEWEST_ELEMENTS <= key.volume < 2**31


def _as_rows(key: Value, axis: int, filler: Value) -> Value:
    """The keys as a matrix. Padding becomes `filler`, which no key exceeds, so it sorts last."""
    key = hlo.move_axis(hlo.mask(key, [axis], filler).buffer, axis, -1)
    return stored(hlo.reshape(key, [math.prod(key.extent[:-1]), key.extent[-1]]))


def _from_rows(rows: Value, like: Value, axis: int) -> Value:
    others = [n for other, n in enumerate(like.extent) if other != axis]
    positions = hlo.move_axis(hlo.reshape(rows, [*others, rows.extent[-1]]), -1, axis)
    return hlo.convert(positions, hlo.i64).labelled(like.shape)


@sorting.order_of_keys.on("cpu")
def order_without_comparator(key: Value, axis: int) -> Value:
    length = key.extent[axis]
    if not _suits(key) or (key.dtype is hlo.i32 and length < _SHORTEST_FOR_RADIX_32):
        return sorting.order_of_keys.portable(key, axis)
    low, high = (f(key, range(key.ndim)) for f in (hlo.reduce_min, hlo.reduce_max))
    rows = _as_rows(key, axis, high)
    order = _by_all_pairs(rows) if length <= _LONGEST_FOR_ALL_PAIRS else _by_radix(rows, low, high)
    return _from_rows(order, key, axis)


def _by_all_pairs(rows: Value) -> Value:
    """An element's rank is the number of those that precede it."""
    own, other = hlo.unsqueeze(rows, 2), hlo.unsqueeze(rows, 1)
    square = [rows.extent[1]] * 2
    is_earlier = hlo.iota(square, 1) < hlo.iota(square, 0)
    precedes = (other < own) | (hlo.eq(other, own) & is_earlier)
    ranks = fused_sum(hlo.convert(precedes, hlo.i64), [2])
    return hlo.put_along(
        hlo.full(rows.shape, 0, hlo.i32), ranks, 1, hlo.iota(rows.shape, 1, hlo.i32)
    )


def _by_radix(rows: Value, low: Value, high: Value) -> Value:
    """One counting sort for each digit in which the keys differ, from the least significant on."""
    count, length = rows.extent
    bits, size = min(length.bit_length() - 1, _MOST_DIGIT_BITS), count * length
    unsigned = hlo.u32 if rows.dtype is hlo.i32 else hlo.u64
    keys, span = (hlo.bitcast(x - low, unsigned) for x in (hlo.reshape(rows, [size]), high))
    row = hlo.iota(rows.shape, 0, hlo.i32)

    def sort_by_digit(shift: Value, order: Value) -> list[Value]:
        digits = hlo.convert((hlo.take(keys, [order], [0]) >> shift) & (2**bits - 1), hlo.i32)
        # Each row has buckets of its own, so that all rows are sorted as one vector.
        [buckets] = hlo.barrier(
            hlo.reshape(hlo.reshape(digits, rows.shape) + (row << bits), [size])
        )
        zeros, one = hlo.full([count << bits], 0, hlo.i32), hlo.as_value(1, hlo.i32)
        counts = hlo.put(zeros, [buckets], [0], one, "add")

        def move(i: Value, next_free: Value, moved: Value) -> list[Value]:
            bucket = element(buckets, i)
            place = element(next_free, bucket)
            moved = with_element(moved, place, element(order, i))
            return [with_element(next_free, bucket, place + 1), moved]

        firsts = hlo.cumulative(counts, 0, "add") - counts

        def move_all() -> list[Value]:
            return for_range(0, size, 1, [firsts, hlo.full([size], 0, hlo.i32)], move)[1:]

        return [shift + bits, *natively(move_all)]

    start = [hlo.as_value(0, unsigned), hlo.iota([size], 0, hlo.i32)]
    _, order = hlo.loop(start, lambda shift, _: hlo.ne(span >> shift, 0), sort_by_digit)
    return hlo.reshape(order, rows.shape) - row * length


def _bisect(rows: Value, rank: Value, lowest: int, bits: int) -> Value:
    """The element of each row that has this rank, found a bit at a time by counting."""

    def decide(done: Value, found: Value) -> list[Value]:
        trial = found + (hlo.as_value(1, rows.dtype) << hlo.convert(bits - 1 - done, rows.dtype))
        return [hlo.where(_count_below(rows, trial) <= rank, trial, found)]

    return for_range(0, bits, 1, [hlo.full(rank.shape, lowest, rows.dtype)], decide)[0]


def _count_below(rows: Value, limits: Value) -> Value:
    is_below = rows < hlo.unsqueeze(limits, 1)
    return hlo.convert(fused_sum(hlo.convert(is_below, rows.dtype), [1]), hlo.i32)


@sorting.position_of_rank.on("cpu")
def position_by_bisection(key: Value, rank: Value, axis: int) -> Value:
    length = key.extent[axis]
    if not _suits(key) or length < _SHORTEST_FOR_BISECTION:
        return sorting.position_of_rank.portable(key, rank, axis)
    rows = _as_rows(key, axis, hlo.as_value(key.dtype.highest, key.dtype))
    like = hlo.conform(rank, hlo.replaced(key.shape, axis, 1))
    rank = hlo.convert(hlo.reshape(like.buffer, rows.extent[:1]), hlo.i32)
    found = _bisect(rows, rank, int(key.dtype.lowest), key.dtype.bits)
    # Equal keys rank by their positions.
    ties = hlo.where(
        hlo.eq(rows, hlo.unsqueeze(found, 1)), hlo.iota(rows.shape, 1, hlo.i32), length
    )
    position = _bisect(stored(ties), rank - _count_below(rows, found), 0, (length - 1).bit_length())
    return _from_rows(hlo.unsqueeze(position, 1), like, axis)
