"""A few rows times int4 weights, which are scaled once for each group instead of one by one.

A nibble `q` stands for ``q * scale + lowest``, so a group's part of a result is
``scale * sum(x * q) + lowest * sum(x)``. Nibbles are masked where they lie in a word of 32 bits,
and never moved: each sum is then too large by a power of 16, and they are in another order.
"""

import functools
from collections.abc import Callable

from dynaxla.kernels import tasks, vectors
from dynaxla.kernels.code import (
    CACHE_LINE,
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    f32,
    i32,
    like,
    zeros,
)
from dynaxla.kernels.formats import GroupedInt4
from dynaxla.kernels.tiles import Tile

_GROUP = GroupedInt4.SMALLEST_GROUP
# A word's top nibble holds its sign. With that bit flipped, it reads as `q - 8`.
_TOP = 7
Panel = Callable[[Int], tuple[Pointer, list[tuple[Value, Value]]]]
"""The packed weights, and their scales from a position along the summed axis on."""


def _places(weights: GroupedInt4) -> list[tuple[int, int]]:
    """A word of a row and a nibble of that, for each lane of the totals."""
    return [(word, nibble) for nibble in range(8) for word in range(weights.width // 8)]


def _group_sums(
    weights: GroupedInt4, tile: Tile, rows: list[Pointer], packed: Pointer
) -> list[list[Value]]:
    """For each row and each of the `_places`, the sum of the inputs times the masked words."""
    code, lanes, row_bytes = packed.code, tile.lanes, weights.width // 2
    places, step = _places(weights), max(CACHE_LINE // row_bytes, 1)
    parts = [places[i : i + lanes] for i in range(0, weights.width, lanes)]
    totals = [[Variable(code, zeros(f32, lanes)) for _ in parts] for _ in rows]
    with code.loop(0, _GROUP, step) as first:
        line = packed + first * row_bytes
        (line + tasks.AHEAD_BYTES).prefetch()
        for k in range(step):
            xs = [code.splat((row + first + k).load(), lanes) for row in rows]
            words = (line + k * row_bytes).to(i32).load(row_bytes // 4)
            for j, part in enumerate(parts):
                bits = code.shuffle(words, words, [word for word, _ in part])
                bits = code.and_(bits, bits.type([15 << 4 * nibble for _, nibble in part]))
                if part[-1][1] == _TOP:
                    bits = code.xor(bits, bits.type([(n == _TOP) << 31 for _, n in part]))
                q = code.sitofp(bits, like(bits, f32))
                for x, own in zip(xs, totals, strict=True):
                    own[j].value = code.multiply_add(x, q, own[j].value)
    return [[total.value for total in own] for own in totals]


def _by_output(code: Code, weights: GroupedInt4, sums: list[Value], inputs: Value) -> list[Value]:
    """``sum(x * q)``, from one row of `_group_sums` and ``sum(x)``."""
    places, lanes, plain = _places(weights), inputs.type.count, []
    for start, total in zip(range(0, weights.width, lanes), sums, strict=True):
        nibbles = [nibble for _, nibble in places[start : start + lanes]]
        total = code.fmul(total, total.type([16.0**-nibble for nibble in nibbles]))
        if _TOP in nibbles:
            total = code.multiply_add(
                inputs, total.type([8.0 * (n == _TOP) for n in nibbles]), total
            )
        plain.append(total)
    whole = vectors.joined(code, plain)
    outputs = [weights.output_of(8 * word + nibble) for word, nibble in places]
    order = sorted(range(weights.width), key=outputs.__getitem__)
    return [code.shuffle(whole, whole, order[i : i + lanes]) for i in range(0, len(order), lanes)]


def scaled_sums(
    weights: GroupedInt4, tile: Tile, rows: list[Pointer], length: Int, panel: Panel
) -> list[list[Value]]:
    """Each row's results for one panel."""
    code, lanes = length.code, tile.lanes
    results = [code.on_stack(f32, weights.width) for _ in rows]
    for result in results:
        result.clear(4 * weights.width)
    with code.loop(0, length, _GROUP) as start:
        (packed, scales), inputs = panel(start), [row + start for row in rows]
        sums = _group_sums(weights, tile, inputs, packed + start * (weights.width // 2))
        for x, own, result in zip(inputs, sums, results, strict=True):
            parts = functools.reduce(
                code.fadd, ((x + i).load(lanes) for i in range(0, _GROUP, lanes))
            )
            total = code.shuffle(found := vectors.sums(code, [parts]), found, [0] * lanes)
            result.add_all(
                code.multiply_add(q, scale, code.fmul(total, lowest))
                for q, (scale, lowest) in zip(
                    _by_output(code, weights, own, total), scales, strict=True
                )
            )
    return [[(at + i).load(lanes) for i in range(0, weights.width, lanes)] for at in results]


def any_not_finite(code: Code, totals: list[list[Value]]) -> Value:
    total = functools.reduce(code.fadd, (x for own in totals for x in own))
    return vectors.any_lane(code, code.fcmp_unordered("!=", code.fsub(total, total), total.type(0)))
