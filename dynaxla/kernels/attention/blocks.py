"""Attention for many rows, a block of which lies across the lanes of a few vectors.

On the stack, a block's queries and outputs are [width, rows] and its scores [keys, rows]. Both
products then broadcast single elements of the keys and values, which need no transposing.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynaxla.kernels import vectors
from dynaxla.kernels.attention import heads
from dynaxla.kernels.attention.heads import AttentionKernel, Cache, Head, Operands, Sizes, Strides
from dynaxla.kernels.code import (
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    f32,
    i1,
    i32,
    i64,
    zeros,
)
from dynaxla.kernels.tiles import Tile

KEYS = 48
"""In a block. It is a multiple of the lanes, and of the rows of each tile."""
SPARE = 8
"""The most rows of a tile. The last may run on into spare rows, whose results nothing reads."""
# The terms of a score that are added one after another. More would lose accuracy.
_TERMS = 32


def vectors_for(tile: Tile, rows: int) -> int:
    return 4 if rows > 2 * tile.lanes else ceil_div(rows, tile.lanes)


def tile_of(tile: Tile, count: int) -> tuple[int, int, int]:
    """For `outer_products` with `count` vectors."""
    return min(tile.rows * tile.columns // count, SPARE), count, tile.lanes


@dataclass(frozen=True)
class BlockKernel(AttentionKernel):
    vectors: int

    @property
    def rows(self) -> int:
        return self.vectors * self.tile.lanes


class Block:
    """The rows of a head from `first`, at least one of them real. Further lanes repeat the last."""

    def __init__(self, kernel: BlockKernel, head: Head, first: Int) -> None:
        self.kernel, self.head, self.first, self.code = kernel, head, first, head.code
        self.lanes, self.rows, code = kernel.tile.lanes, kernel.rows, head.code
        self.count = code.minimum(head.rows - first, self.rows)
        self._mask = self.matrix(KEYS)
        self._mask_offsets = code.on_stack(i64, self.rows)
        self._keys_seen = code.on_stack(i32, self.rows)
        with code.loop(0, self.rows) as lane:
            (self._mask_offsets + lane).store(head.offset(head.sizes.mask, self.row(lane)).value)
            (self._keys_seen + lane).store(code.trunc(head.keys_seen(self.row(lane)).value, i32))

    def row(self, lane: Int) -> Int:
        return self.first + self.code.minimum(lane, self.count - 1)

    def matrix(self, length: int) -> Pointer:
        return self.code.on_stack(f32, (length + SPARE) * self.rows)

    def read(self, matrix: Pointer, index: Int | int) -> Iterator[Value]:
        return (
            (matrix + index * self.rows + i).load(self.lanes)
            for i in range(0, self.rows, self.lanes)
        )

    def load(self, base: Pointer, strides: Strides) -> tuple[Pointer, Pointer]:
        """The block's rows of an operand, as [rows, width] and as [width, rows]."""
        code, width, lanes = self.code, self.kernel.width, self.lanes
        plain, across = code.on_stack(f32, self.rows * width), self.matrix(width)
        with code.loop(0, self.rows) as lane:
            row = base.to(self.kernel.format.element) + self.head.offset(strides, self.row(lane))
            (plain + lane * width).store_all(self.head.read(row))
        with code.loop(0, self.rows, lanes) as lane, code.loop(0, width, lanes) as d:
            square = ((plain + (lane + i) * width + d).load(lanes) for i in range(lanes))
            for i, vector in enumerate(vectors.transposed(code, square)):
                (across + (d + i) * self.rows + lane).store(vector)
        return plain, across

    def store(self, across: Pointer, out: Pointer, spare: Pointer) -> None:
        """From [width, rows] to the block's rows of a result, by way of `spare`."""
        code, width, lanes = self.code, self.kernel.width, self.lanes
        with code.loop(0, self.count, lanes) as lane, code.loop(0, width, lanes) as d:
            square = ((across + (d + i) * self.rows + lane).load(lanes) for i in range(lanes))
            for i, vector in enumerate(vectors.transposed(code, square)):
                (spare + (lane + i) * width + d).store(vector)
        with code.loop(0, self.count) as lane:
            row = out.to(f32) + self.head.result_index(self.row(lane)) * width
            row.store_all(self.head.read_wide(spare + lane * width))

    @contextlib.contextmanager
    def each_keys(self, *factors: tuple[Pointer, int]) -> Iterator[tuple[Int, Int]]:
        """The first key and the number of keys, for each block that can change a result.

        `factors` are what else a weight of zero would meet: matrices, each with its length.
        """
        code, head, last = self.code, self.head, self.first + self.count - 1
        are_factors_moderate = i1(1)
        for matrix, length in factors:
            found = head.are_moderate(lambda i, m=matrix: list(self.read(m, i)), 0, length)  # type: ignore[misc]
            are_factors_moderate = code.and_(are_factors_moderate, found)

        def both(k: Int) -> list[Value]:
            return head.read(head.keys.row(k)) + head.read(head.values.row(k))

        def can_skip(start: Int, stop: Int) -> Value:
            return code.and_(are_factors_moderate, head.are_moderate(both, start, stop))

        seen, reached = head.keys_seen(last), head.keys_seen(last, heads.EAGER_KEYS)
        keys = code.choose(can_skip(seen, reached), seen, reached)
        with code.loop(0, keys, KEYS) as start:
            count, is_needed = code.minimum(keys - start, KEYS), Variable(code, i1(1))
            if self.kernel.has_mask:
                with code.if_then(code.not_(self._load_mask(start, count))):
                    is_needed.value = code.not_(can_skip(start, start + count))
            with code.if_then(is_needed.value):
                yield start, count

    def _load_mask(self, start: Int, count: Int) -> Value:
        code, lanes = self.code, self.lanes
        with code.loop(0, self.rows, lanes) as lane, code.loop(0, count, lanes) as k:
            offsets = (Int(code, (self._mask_offsets + lane + i).load()) for i in range(lanes))
            square = ((self.head.mask + offset + start + k).load(lanes) for offset in offsets)
            for i, vector in enumerate(vectors.transposed(code, square)):
                (self._mask + (k + i) * self.rows + lane).store(vector)
        found = Variable(code, zeros(i1, lanes))
        with code.loop(0, count * self.rows, lanes) as k:
            found.value = code.or_(found.value, heads.is_shown(code, (self._mask + k).load(lanes)))
        return vectors.any_lane(code, found.value)

    def stage(self, cache: Cache, start: Int, count: Int) -> Pointer:
        """Keys or values as dense float32: rows that lie far apart evict each other."""
        code, width = self.code, self.kernel.width
        staged = code.on_stack(f32, (KEYS + SPARE) * width)
        with code.loop(0, count) as k:
            (staged + k * width).store_all(self.head.read(cache.row(start + k)))
            cache.prefetch(start + k + KEYS, self.kernel.row_bytes)
        return staged

    def products(self, staged: Pointer, count: Int, across: Pointer) -> Pointer:
        """[keys, width] times [width, rows]."""
        code, width, result = self.code, self.kernel.width, self.matrix(KEYS)
        tile = tile_of(self.kernel.tile, self.kernel.vectors)
        with code.loop(0, count, tile[0]) as k, code.loop(0, width, _TERMS) as first:
            totals = vectors.outer_products(
                code,
                (first, code.minimum(first + _TERMS, width)),
                tile,
                lambda i, d: (staged + k * width + d + i * width).load(),
                lambda d: self.read(across, d),
            )
            at, flat = result + k * self.rows, [total for own in totals for total in own]
            with code.if_else(first > 0) as (later, at_first):
                with later:
                    at.add_all(flat)
                with at_first:
                    at.store_all(flat)
        return result

    def scores(self, products: Pointer, k: Int) -> list[Value]:
        """Those of the block's key `k`: scaled, and with the mask added."""
        scores = [self.code.fmul(product, self.head.scale) for product in self.read(products, k)]
        if not self.kernel.has_mask:
            return scores
        return [
            self.code.fadd(*pair) for pair in zip(scores, self.read(self._mask, k), strict=True)
        ]

    def where_seen(self, key: Int, values: list[Value], otherwise: float) -> list[Value]:
        """Applies `is_causal` to the rows' `values` for one key."""
        code = self.code
        position = code.splat(code.trunc(key.value, i32), self.lanes)
        return [
            code.select(code.icmp_signed("<", position, seen), x, x.type(otherwise))
            for x, seen in zip(values, self.read(self._keys_seen, 0), strict=True)
        ]

    def accumulate(
        self, across: Pointer, fades: list[Value], staged: Pointer, weights: Pointer, count: Int
    ) -> None:
        """``across = across * fades + staged.T @ weights``."""
        code, width = self.code, self.kernel.width
        tile = tile_of(self.kernel.tile, self.kernel.vectors)
        with code.loop(0, width, tile[0]) as d:
            totals = vectors.outer_products(
                code,
                (0, count),
                tile,
                lambda i, k: (staged + d + k * width + i).load(),
                lambda k: self.read(weights, k),
            )
            for i, own in enumerate(totals):
                terms = zip(self.read(across, d + i), fades, own, strict=True)
                (across + (d + i) * self.rows).store_all([code.multiply_add(*t) for t in terms])


@dataclass(frozen=True)
class Blocks(BlockKernel):
    """Results are the output, and for each row the highest score and the sum of the weights."""

    buffer_count = 9

    @property
    def name(self) -> str:
        return f"attention_{self.variant}_v{self.vectors}"

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        *operands, out, statistics = buffers
        blocks = (sizes.query_extent * sizes.group + self.rows - 1) // self.rows
        head = Head(self, sizes, task // blocks, Operands(*operands))
        # Under a causal mask the last rows take longest, and so should start first.
        first = (blocks - 1 - task % blocks) * self.rows
        stop = code.minimum(first + self.rows, head.row_extent)
        head.clear_padding(first, stop, (out, self.width), (statistics, 2))
        with code.if_then(first < head.rows):
            self._attend(Block(self, head, first), out, statistics)

    def _attend(self, block: Block, out: Pointer, statistics: Pointer) -> None:
        code, head, nothing = block.code, block.head, zeros(f32, block.lanes)
        spare, queries = block.load(head.query, head.sizes.query)
        outputs = block.matrix(self.width)
        outputs.clear((self.width + SPARE) * self.rows * 4)
        peaks = [Variable(code, nothing.type(-math.inf)) for _ in range(self.vectors)]
        totals = [Variable(code, nothing) for _ in range(self.vectors)]

        with block.each_keys((queries, self.width)) as (start, count):
            scores = block.products(block.stage(head.keys, start, count), count, queries)
            before = [peak.value for peak in peaks]
            with code.loop(0, count) as k:
                own = block.where_seen(start + k, block.scores(scores, k), -math.inf)
                (scores + k * self.rows).store_all(own)
                for peak, score in zip(peaks, own, strict=True):
                    peak.value = vectors.larger(code, peak.value, score)
            bases = [heads.reference(code, peak.value) for peak in peaks]
            fades = [heads.weight(code, *pair) for pair in zip(before, bases, strict=True)]
            added = [Variable(code, nothing) for _ in totals]
            with code.loop(0, count) as k:
                own = [
                    heads.weight(code, *p) for p in zip(block.read(scores, k), bases, strict=True)
                ]
                (scores + k * self.rows).store_all(own)
                for part, weights in zip(added, own, strict=True):
                    part.value = code.fadd(part.value, weights)
            for total, fade, part in zip(totals, fades, added, strict=True):
                total.value = code.multiply_add(total.value, fade, part.value)
            block.accumulate(outputs, fades, block.stage(head.values, start, count), scores, count)

        divisors = [heads.divisor(code, total.value) for total in totals]
        factors = [code.fdiv(nothing.type(1.0), divisor) for divisor in divisors]
        with code.loop(0, self.width) as d:
            pairs = zip(block.read(outputs, d), factors, strict=True)
            (outputs + d * self.rows).store_all([code.fmul(*pair) for pair in pairs])
        block.store(outputs, out, spare)
        spare.store_all([*(heads.reference(code, peak.value) for peak in peaks), *divisors])
        with code.loop(0, block.count) as lane:
            at = statistics.to(f32) + head.result_index(block.row(lane)) * 2
            for i in range(2):
                (at + i).store((spare + lane + i * self.rows).load())
