"""Arithmetic and movement on whole vectors, which several kernels share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from dynaxla.kernels.code import (
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    f32,
    i1,
    i32,
    like,
    void,
    zeros,
)

# Adding this to a float rounds it to an integer, which the lowest bits of the sum then hold.
_ROUNDER = 1.5 * 2**23
# In two parts, of which the first has so few bits that its multiples are exact.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375
# Here the power of two has an exponent of all zero bits, and so is zero.
_LOWEST_OF_EXP = -88.0


def _bits(lanes: int) -> Iterator[int]:
    return (1 << shift for shift in range(lanes.bit_length() - 1))


def _pairs(vectors: Sequence[Value]) -> Iterable[tuple[Value, Value]]:
    return zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)


def sums(code: Code, vectors: Sequence[Value]) -> Value:
    """One vector, whose lane i is the sum of ``vectors[i]``. All are added in one order."""
    lanes = vectors[0].type.count
    # Each round halves the vectors: a lane keeps its own of one, and adds its partner's.
    for bit in _bits(lanes):
        own = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        partner = [lane ^ bit for lane in own]
        vectors = [
            code.plus(code.shuffle(a, b, own), code.shuffle(a, b, partner))
            for a, b in _pairs(vectors)
        ]
    return joined(code, vectors)


def joined(code: Code, vectors: Sequence[Value]) -> Value:
    while len(vectors) > 1:
        vectors = [code.shuffle(a, b, range(2 * a.type.count)) for a, b in _pairs(vectors)]
    return vectors[0]


def any_lane(code: Code, flags: Value) -> Value:
    return code.external(f"llvm.vector.reduce.or.v{flags.type.count}i1", i1, flags)


def transposed(code: Code, vectors: Iterable[Value]) -> list[Value]:
    """Of as many vectors as each has lanes."""
    rows = list(vectors)
    lanes = len(rows)
    for bit in _bits(lanes):
        upper = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        lower = [lane + bit for lane in upper]
        for i in (i for i in range(lanes) if not i & bit):
            a, b = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = code.shuffle(a, b, upper), code.shuffle(a, b, lower)
    return rows


def pair_products(code: Code, a: Value, b: Value) -> Value:
    """Of narrow integers: the int32 sum of each two neighbours' products. x86 has `pmaddwd`."""
    products = code.mul(*(code.sext(x, like(x, i32)) for x in (a, b)))
    halves = (code.shuffle(products, products, range(i, a.type.count, 2)) for i in (0, 1))
    return code.add(*halves)


def larger(code: Code, a: Value, b: Value) -> Value:
    """Where `b` is NaN, it is `a`."""
    return code.select(code.fcmp_ordered(">", b, a), b, a)


def largest_lane(code: Code, vector: Value) -> Value:
    """In every lane."""
    lanes = vector.type.count
    for bit in _bits(lanes):
        partners = code.shuffle(vector, vector, [lane ^ bit for lane in range(lanes)])
        vector = larger(code, vector, partners)
    return vector


def exp(code: Code, x: Value) -> Value:
    """For `x` below 88. It keeps NaN, and is zero below -87.7, as in ATen's attention.

    Denormal weights would make the product that follows very slow on some processors.
    """
    constant, words = x.type, like(x, i32)
    x = larger(code, x, constant(_LOWEST_OF_EXP))
    rounded = code.multiply_add(x, constant(1 / math.log(2)), constant(_ROUNDER))
    twos, rest = code.fsub(rounded, constant(_ROUNDER)), x
    for part in _LOG_2:
        rest = code.multiply_add(twos, constant(-part), rest)
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = code.multiply_add(series, rest, constant(1 / math.factorial(power)))
    exponent = code.shl(code.add(code.bitcast(rounded, words), words(127)), words(23))
    return code.fmul(series, code.bitcast(exponent, constant))


def outer_products(
    code: Code,
    span: tuple[Int | int, Int | int],
    tile: tuple[int, int, int],
    scalar: Callable[[int, Int], Value],
    vectors: Callable[[Int], Iterable[Value]],
) -> list[list[Value]]:
    """For each row i, the sum of ``scalar(i, k) * vectors(k)``. `tile`: rows, vectors, lanes."""
    rows, count, lanes = tile
    totals = [[Variable(code, zeros(f32, lanes)) for _ in range(count)] for _ in range(rows)]
    with code.loop(*span) as k:
        xs, ws = (code.splat(scalar(i, k), lanes) for i in range(rows)), vectors(k)
        # Registers hold the shorter side whole, and one vector of the other at a time.
        if rows < count:
            held = list(enumerate(xs))
            pairs = ((i, j, x, w) for j, w in enumerate(ws) for i, x in held)
        else:
            held = list(enumerate(ws))
            pairs = ((i, j, x, w) for i, x in enumerate(xs) for j, w in held)
        for i, j, x, w in pairs:
            totals[i][j].value = code.multiply_add(x, w, totals[i][j].value)
    return [[total.value for total in own] for own in totals]


class Span:
    """Neighbouring vectors of float32, of which only `count` lanes may exist in memory."""

    def __init__(self, code: Code, lanes: int, vectors: int, count: Int | None = None) -> None:
        self._code, self._lanes, self._starts = code, lanes, range(0, vectors * lanes, lanes)
        self._masks = count and [code.not_(code.lanes_from(count - i, lanes)) for i in self._starts]

    @staticmethod
    def cases(count: Int, lanes: int, vectors: int) -> Iterator["Span"]:
        """The body of this `for` is written twice, for masks are slow on some CPUs."""
        with count.code.if_else(count >= lanes * vectors) as (whole, partial):
            with whole:
                yield Span(count.code, lanes, vectors)
            with partial:
                yield Span(count.code, lanes, vectors, count)

    def load(self, at: Pointer) -> list[Value]:
        if not self._masks:
            return [(at + i).load(self._lanes) for i in self._starts]
        name, rest = f"llvm.masked.load.v{self._lanes}f32.p0", zeros(f32, self._lanes)
        return [
            self._code.external(name, rest.type, (at + i).value, i32(1), mask, rest)
            for i, mask in zip(self._starts, self._masks, strict=True)
        ]

    def store(self, at: Pointer, vectors: list[Value]) -> None:
        if not self._masks:
            at.store_all(vectors)
            return
        name = f"llvm.masked.store.v{self._lanes}f32.p0"
        for i, vector, mask in zip(self._starts, vectors, self._masks, strict=True):
            self._code.external(name, void, vector, (at + i).value, i32(1), mask)
