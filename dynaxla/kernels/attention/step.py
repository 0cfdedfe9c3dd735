"""Attention for a few rows: each reads a block of keys and values while that is in the cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dynaxla.kernels import vectors
from dynaxla.kernels.attention import heads
from dynaxla.kernels.attention.heads import AttentionKernel, Head, Operands, Sizes
from dynaxla.kernels.code import Code, Int, Pointer, Value, Variable, f32, i64, zeros
from dynaxla.kernels.tiles import Tile

_KEYS = 64
_MOST_VECTORS = 8


def most_rows(tile: Tile) -> int:
    """With more, it is faster to give each row a lane."""
    return tile.lanes // 2


class _Row(NamedTuple):
    """What a row keeps on the stack. The last two are a vector each."""

    query: Pointer
    output: Pointer
    peak: Pointer
    total: Pointer


@dataclass(frozen=True)
class Step(AttentionKernel):
    """Results are the output, and for each row the highest score and the sum of the weights."""

    buffer_count = 9

    @property
    def name(self) -> str:
        return f"attention_step_{self.variant}"

    def _filled(self, head: Head) -> Int:
        """The keys to read: whole blocks, up to the last of which the mask shows a row anything."""
        code, lanes = head.code, self.tile.lanes
        keys = head.keys_seen(code.maximum(head.rows - 1, 0), heads.EAGER_KEYS)
        if not self.has_mask:
            return keys
        last = Variable(code, i64(0))
        with code.loop(0, head.rows) as row, code.loop(0, keys, lanes) as k:
            mask = head.mask + head.offset(head.sizes.mask, row)
            shown = heads.is_shown(code, (mask + k).load(lanes))
            found = vectors.any_lane(
                code, code.and_(shown, code.not_(code.lanes_from(keys - k, lanes)))
            )
            last.value = code.maximum(Int(code, last.value), code.choose(found, k, 0)).value
        return code.minimum(keys, (Int(code, last.value) // _KEYS + 1) * _KEYS)

    def _products(self, head: Head, query: Pointer, k: Int, stop: Int) -> Value:
        """With a vector's worth of keys from `k`. Those from `stop` repeat the last."""
        code, own, totals = head.code, head.read_wide(query), []
        for i in range(self.tile.lanes):
            total = zeros(f32, self.tile.lanes)
            row = head.keys.row(code.minimum(k + i, stop - 1))
            for a, b in zip(own, head.read(row), strict=True):
                total = code.multiply_add(a, b, total)
            totals.append(total)
        return vectors.sums(code, totals)

    def _add_values(
        self, head: Head, weights: Pointer, span: tuple[Int, Int], out: Pointer, fade: Value
    ) -> None:
        code, lanes = head.code, self.tile.lanes
        count = max(n for n in range(1, _MOST_VECTORS + 1) if self.width // lanes % n == 0)
        with code.loop(0, self.width, count * lanes) as d:

            def row(k: Int) -> list[Value]:
                at = head.values.row(k) + d
                return [self.format.read(at + i * lanes, lanes) for i in range(count)]

            [totals] = vectors.outer_products(
                code, span, (1, count, lanes), lambda _, k: (weights + (k - span[0])).load(), row
            )
            for i, total in enumerate(totals):
                at = out + d + i * lanes
                at.store(code.multiply_add(at.load(lanes), fade, total))

    def _attend(
        self, head: Head, row: Int, state: _Row, mask: Pointer, start: Int, stop: Int
    ) -> None:
        """Take one block of keys into a row's running softmax."""
        code, lanes, scores = head.code, self.tile.lanes, head.code.on_stack(f32, _KEYS)
        before = state.peak.load(lanes)
        top, seen = Variable(code, before), code.minimum(stop, head.keys_seen(row))
        with code.loop(start, stop, lanes) as k:
            with code.if_then(row.equals(0)), code.loop(k, k + lanes) as position:
                head.values.prefetch(position, self.row_bytes)
                head.keys.prefetch(position + _KEYS, self.row_bytes)
            score = code.fmul(self._products(head, state.query, k, stop), head.scale)
            if self.has_mask:
                score = code.fadd(score, (mask + k).load(lanes))
            score = code.select(code.lanes_from(seen - k, lanes), score.type(-math.inf), score)
            (scores + (k - start)).store(score)
            top.value = vectors.larger(code, top.value, score)
        peak = vectors.largest_lane(code, top.value)
        base, added = heads.reference(code, peak), Variable(code, zeros(f32, lanes))
        with code.loop(0, stop - start, lanes) as k:
            weights = heads.weight(code, (scores + k).load(lanes), base)
            (scores + k).store(weights)
            added.value = code.fadd(added.value, weights)
        fade = heads.weight(code, before, base)
        state.peak.store(peak)
        state.total.store(code.multiply_add(state.total.load(lanes), fade, added.value))
        self._add_values(head, scores, (start, stop), state.output, fade)

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        *operands, out, statistics = buffers
        head, lanes, width = (
            Head(self, sizes, task, Operands(*operands)),
            self.tile.lanes,
            self.width,
        )
        stack = code.on_stack(f32, most_rows(self.tile) * 2 * (width + lanes))

        def state_of(row: Int) -> _Row:
            own = stack + row * (2 * (width + lanes))
            return _Row(own, own + width, own + 2 * width, own + (2 * width + lanes))

        head.clear_padding(0, head.row_extent, (out, width), (statistics, 2))
        with code.loop(0, head.rows) as row:
            state = state_of(row)
            state.query.store_all(head.read(head.query + head.offset(sizes.query, row)))
            state.output.clear(width * 4)
            state.peak.store(zeros(f32, lanes).type(-math.inf))
            state.total.store(zeros(f32, lanes))

        keys = self._filled(head)
        with code.loop(0, keys, _KEYS) as start, code.loop(0, head.rows) as row:
            mask = head.mask + head.offset(sizes.mask, row)
            self._attend(head, row, state_of(row), mask, start, code.minimum(start + _KEYS, keys))

        with code.loop(0, head.rows) as row:
            state, index = state_of(row), head.result_index(row)
            total = heads.divisor(code, vectors.sums(code, [state.total.load(lanes)]))
            output = [code.fdiv(x, total) for x in head.read_wide(state.output)]
            (out.to(f32) + index * width).store_all(output)
            base = heads.reference(code, state.peak.load(lanes))
            (statistics.to(f32) + index * 2).store(code.shuffle(base, total, [0, lanes]))
