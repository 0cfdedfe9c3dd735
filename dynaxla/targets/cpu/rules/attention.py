"""Attention in blocks of batch entries, heads and queries.

The whole score matrix never exists, and under a causal mask a block skips the keys after it.
"""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.kernels.attention.heads import EAGER_KEYS
from dynaxla.lowering.rules import attention
from dynaxla.lowering.rules.attention import QUERIES, Attention, Step
from dynaxla.targets.cpu.loops import in_loop

# 4 MiB of float32, which stays in the cache between a block's two products.
_SCORES_PER_BLOCK = 2**20
# With fewer rows, repacking the keys and values outweighs a product.
_FEWEST_QUERIES = 256
# Causal queries go in stages, which skip later keys. Each is more code to compile, and eight skip
# 7/16 of the scores, near the limit of a half.
_CAUSAL_STAGES = 8


@attention.as_factor.on("cpu")
def unrounded(x: Value, other: Value) -> Value:
    return x


def _only(whole: Attention, axis: int, start: Value, length: int) -> Attention:
    def cut(x: Value) -> Value:
        return attention.cut(x, axis, start, length)

    query, key, value = map(cut, (whole.query, whole.key, whole.value))
    mask = None if whole.mask is None else cut(whole.mask)
    return Attention(
        query, key, value, mask, whole.causal, whole.scale, lambda x: cut(whole.part(x))
    )


def _stage(whole: Attention, step: Step, per_query: int, start: int, end: int) -> list[Value]:
    """The queries from `start` to `end`, in a loop if their scores would be too many."""
    reached = end + -end % EAGER_KEYS
    keys = sizes.minimum(whole.key.shape[2], reached) if whole.causal else whole.key.shape[2]
    seen = [hlo.narrow(x, 2, 0, keys) for x in (whole.key, whole.value)]
    per_row = math.prod(whole.query.extent[:QUERIES]) * hlo.capacity(keys)
    length = 1 << max(_SCORES_PER_BLOCK // max(per_row, 1), _FEWEST_QUERIES).bit_length() - 1
    count = (end - start) // length
    if count < 2:
        return list(whole.block(step, start, end - start, *seen))

    def block(done: Value) -> Sequence[Value]:
        return whole.block(step, done + start, length, *seen)

    totals, rest = in_loop(block, QUERIES, count, length, per_query), start + count * length
    if rest == end:
        return totals
    return _join([totals, whole.block(step, rest, end - rest, *seen)], per_query)


def _stages(whole: Attention, step: Step, per_query: int) -> list[Value]:
    queries = whole.query.extent[QUERIES]
    # Stages end where eager's blocks do, so that a hidden NaN reaches the same queries.
    length = EAGER_KEYS * math.ceil(max(queries, 1) / (EAGER_KEYS * _CAUSAL_STAGES))
    ends = [*range(length, queries, length), queries] if whole.causal else [queries]
    parts = []
    for start, end in zip([0, *ends], ends, strict=False):
        results = _stage(whole, step, per_query, start, end)
        for index, x in enumerate(results[per_query:], per_query):
            unseen = whole.key.shape[2] - x.shape[2]
            results[index] = hlo.pad(x, 0, [(0, 0), (0, 0), (0, unseen), (0, 0)])
        parts.append(results)
    return _join(parts, per_query)


@attention.run.on("cpu")
def in_blocks(whole: Attention, step: Step, per_query: int) -> Sequence[Value]:
    *outer, queries, _ = whole.query.extent
    scores = math.prod(outer) * min(queries, _FEWEST_QUERIES) * whole.key.extent[2]
    axes = [a for a in (0, 1) if isinstance(whole.query.shape[a], int) and outer[a] > 1]
    if not axes or scores <= 3 * _SCORES_PER_BLOCK // 2:
        return _stages(whole, step, per_query)
    axis = axes[0]
    most = max(outer[axis] * _SCORES_PER_BLOCK // scores, 1)
    length = next(n for n in range(most, 0, -1) if outer[axis] % n == 0)

    def some(start: Value) -> Sequence[Value]:
        return in_blocks(_only(whole, axis, start, length), step, per_query)

    return in_loop(some, axis, outer[axis] // length, length, joined=None)


def _join(parts: Sequence[Sequence[Value]], per_query: int) -> list[Value]:
    columns = list(zip(*parts, strict=True))
    joined = [hlo.concatenate(column, QUERIES) for column in columns[:per_query]]
    return joined + [sum(column[1:], column[0]) for column in columns[per_query:]]
