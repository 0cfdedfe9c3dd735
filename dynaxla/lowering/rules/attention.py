"""Scaled dot-product attention, as one unit, forward and backward.

Batch entries, heads and queries are taken in blocks, so that the whole score matrix never exists,
and under a causal mask a block skips the keys that come after it. Below the two rules, whatever has
a row for each query is ``[batch, key heads, queries' heads for each, queries, ...]``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import below_maximum
from dynaxla.lowering.rules.matmul import contract
from dynaxla.lowering.table import Op, rule

_QUERIES = 3
_SCORES_PER_BLOCK = 2**20
_FEWEST_QUERIES = 128
_CAUSAL_STAGES = 4

Step = Callable[[Callable[[Value], Value], Value, Value, Value], Sequence[Value]]
"""Takes what cuts a block's rows out of a value, the block's scores, its keys and its values."""


def _grouped(x: Value, heads: sizes.Dim) -> Value:
    """Split the heads. Padded queries become ordinary rows of zeros, which add no gradient."""
    x = hlo.reshape(x, [x.shape[0], heads, x.shape[1] // heads, *x.shape[2:]])
    x = hlo.mask(hlo.compact(x, [_QUERIES]), [_QUERIES], 0)
    return x.labelled(hlo.replaced(x.shape, _QUERIES, x.extent[_QUERIES]))


def _ungrouped(x: Value, shape: Sequence[sizes.Dim]) -> Value:
    return hlo.reshape(hlo.narrow(x, _QUERIES, 0, shape[2]), shape)


def _grouped_mask(mask: Value, query: Value, key: Value) -> Value:
    """Its axes of length one stay so, for a loop would store it at its broadcast size."""
    own = [1] * (query.ndim - mask.ndim) + list(mask.shape)
    shape = [1 if sizes.same(n, 1) else full for n, full in zip(own[:3], query.shape, strict=False)]
    mask = hlo.broadcast_to(mask, [*shape, key.shape[2]])
    return _grouped(mask, 1 if sizes.same(shape[1], 1) else key.shape[1])


def _cut(x: Value, axis: int, start: int | Value, length: int) -> Value:
    return x if sizes.same(x.shape[axis], 1) else hlo.narrow(x, axis, start, length)


def _in_loop(
    compute: Callable[[Value], Sequence[Value]],
    axis: int,
    count: int,
    length: int,
    joined: int | None,
) -> list[Value]:
    """Join the first `joined` results, or all, of `count` parts along `axis`; add up the rest."""

    def advance(done: Value, *totals: Value) -> list[Value]:
        pairs = list(zip(totals, compute(done), strict=True))
        written = [hlo.update_slice(total, axis, done, part) for total, part in pairs[:joined]]
        return [done + length, *written, *(total + part for total, part in pairs[joined:])]

    first = hlo.constant(0, hlo.i64)
    # This part is emitted only for its types.
    like = compute(first)
    joined = len(like) if joined is None else joined
    shapes = [hlo.replaced(x.shape, axis, count * length) for x in like[:joined]]
    shapes += [list(x.shape) for x in like[joined:]]
    zeros = [hlo.full(shape, 0, x.dtype) for shape, x in zip(shapes, like, strict=True)]
    return list(hlo.loop([first, *zeros], lambda done, *_: done < count * length, advance)[1:])


@dataclass
class _Attention:
    query: Value
    key: Value
    value: Value
    mask: Value | None
    causal: bool
    scale: Value
    part: Callable[[Value], Value] = lambda x: x
    """Cuts these batch entries and heads out of a value that has them all."""

    @staticmethod
    def of(
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None,
        causal: bool,
        scale: float | None,
    ) -> "_Attention":
        mask = None if mask is None else _grouped_mask(mask, query, key)
        factor = 1 / hlo.sqrt(hlo.as_value(query.shape[-1], hlo.f64)) if scale is None else scale
        factor = hlo.as_value(factor, query.dtype.widened)
        return _Attention(_grouped(query, key.shape[1]), key, value, mask, causal, factor)

    def _only(self, axis: int, start: Value, length: int) -> "_Attention":
        def cut(x: Value) -> Value:
            return _cut(x, axis, start, length)

        query, key, value = map(cut, (self.query, self.key, self.value))
        mask = None if self.mask is None else cut(self.mask)
        return _Attention(
            query, key, value, mask, self.causal, self.scale, lambda x: cut(self.part(x))
        )

    def _block(
        self, step: Step, start: int | Value, length: int, key: Value, value: Value
    ) -> Sequence[Value]:
        def rows(x: Value) -> Value:
            return _cut(x, _QUERIES, start, length)

        scores = contract("bhgqd,bhkd->bhgqk", rows(self.query), key) * self.scale
        if self.mask is not None:
            mask = hlo.narrow(rows(self.mask), 4, 0, key.shape[2])
            scores = scores + hlo.convert(mask, scores.dtype)
        if self.causal:
            position = hlo.iota(scores.shape, _QUERIES, hlo.i32) + hlo.as_value(start, hlo.i32)
            scores = hlo.where(hlo.iota(scores.shape, 4, hlo.i32) <= position, scores, -math.inf)
        return step(lambda x: rows(self.part(x)), scores, key, value)

    def _stage(self, step: Step, per_query: int, start: int, end: int) -> list[Value]:
        """The queries from `start` to `end`, in a loop if their scores would be too many."""
        keys = sizes.minimum(self.key.shape[2], end) if self.causal else self.key.shape[2]
        seen = [hlo.narrow(x, 2, 0, keys) for x in (self.key, self.value)]
        per_row = math.prod(self.query.extent[:_QUERIES]) * hlo.capacity(keys)
        length = 1 << max(_SCORES_PER_BLOCK // max(per_row, 1), _FEWEST_QUERIES).bit_length() - 1
        count = (end - start) // length
        if count < 2:
            return list(self._block(step, start, end - start, *seen))

        def block(done: Value) -> Sequence[Value]:
            return self._block(step, done + start, length, *seen)

        totals, rest = _in_loop(block, _QUERIES, count, length, per_query), start + count * length
        if rest == end:
            return totals
        return _join([totals, self._block(step, rest, end - rest, *seen)], per_query)

    def _stages(self, step: Step, per_query: int) -> list[Value]:
        queries = self.query.extent[_QUERIES]
        stages = min(queries // _FEWEST_QUERIES, _CAUSAL_STAGES) if self.causal else 1
        ends = [queries // stages * (stage + 1) for stage in range(stages - 1)] + [queries]
        parts = []
        for start, end in zip([0, *ends], ends, strict=False):
            results = self._stage(step, per_query, start, end)
            for index, x in enumerate(results[per_query:], per_query):
                unseen = self.key.shape[2] - x.shape[2]
                results[index] = hlo.pad(x, 0, [(0, 0), (0, 0), (0, unseen), (0, 0)])
            parts.append(results)
        return _join(parts, per_query)

    def run(self, step: Step, per_query: int) -> list[Value]:
        """Join the first `per_query` results of each block, and add up the rest over all keys."""
        *outer, queries, _ = self.query.extent
        scores = math.prod(outer) * min(queries, _FEWEST_QUERIES) * self.key.extent[2]
        axes = [a for a in (0, 1) if isinstance(self.query.shape[a], int) and outer[a] > 1]
        if not axes or scores <= 2 * _SCORES_PER_BLOCK:
            return self._stages(step, per_query)
        axis = axes[0]
        most = max(outer[axis] * _SCORES_PER_BLOCK // scores, 1)
        length = next(n for n in range(most, 0, -1) if outer[axis] % n == 0)

        def some(start: Value) -> list[Value]:
            return self._only(axis, start, length).run(step, per_query)

        return _in_loop(some, axis, outer[axis] // length, length, joined=None)


def _join(parts: Sequence[Sequence[Value]], per_query: int) -> list[Value]:
    columns = list(zip(*parts, strict=True))
    joined = [hlo.concatenate(column, _QUERIES) for column in columns[:per_query]]
    return joined + [sum(column[1:], column[0]) for column in columns[per_query:]]


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    op: Op,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value]:
    require(dropout == 0, "this kernel has no dropout")

    def step(rows: object, scores: Value, key: Value, value: Value) -> list[Value]:
        peak = hlo.reduce_max(scores, [4], keepdim=True)
        # A row that is masked throughout gives zeros.
        blind = hlo.eq(peak, -math.inf)
        peak = hlo.where(blind, 0, peak)
        weights = hlo.exp(below_maximum(scores, peak))
        total = hlo.where(blind, 1, hlo.reduce_sum(weights, [4], keepdim=True))
        # Dividing after the second product touches fewer elements.
        output = contract("bhgqk,bhkd->bhgqd", weights, value) * (1 / total)
        return [output, hlo.squeeze(peak + hlo.log(total), 4)]

    output, logsumexp = _Attention.of(query, key, value, attn_mask, causal, scale).run(step, 2)
    return _ungrouped(output, op.shape), _ungrouped(logsumexp, query.shape[:-1])


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    op: Op,
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    logsumexp: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value, Value]:
    require(dropout == 0, "this kernel has no dropout")
    whole = _Attention.of(query, key, value, attn_mask, causal, scale)
    grad, output, logsumexp = (_grouped(x, key.shape[1]) for x in (grad, output, logsumexp))
    grad, logsumexp = hlo.widen(grad), hlo.unsqueeze(logsumexp, -1)
    expected = hlo.reduce_sum(grad * hlo.widen(output), [4], keepdim=True)

    def step(
        rows: Callable[[Value], Value], scores: Value, key: Value, value: Value
    ) -> list[Value]:
        weights = hlo.exp(below_maximum(scores, rows(logsumexp)))
        grad_weights = contract("bhgqd,bhkd->bhgqk", rows(grad), value)
        grad_scores = weights * (grad_weights - rows(expected)) * whole.scale
        # With the small operand on the left, neither large one has to be transposed.
        return [
            contract("bhgqk,bhkd->bhgqd", grad_scores, key),
            contract("bhgqd,bhgqk->bhkd", rows(whole.query), grad_scores),
            contract("bhgqd,bhgqk->bhkd", rows(grad), weights),
        ]

    grad_query, grad_key, grad_value = whole.run(step, 1)
    return _ungrouped(grad_query, query.shape), grad_key, grad_value
