"""Reductions, in forms that XLA:CPU vectorizes and whose totals do not drift."""

import functools
import math
from collections.abc import Sequence
from itertools import groupby

from dynaxla.hlo import dtypes, shapes, static
from dynaxla.hlo.control import barrier
from dynaxla.hlo.elementwise import elementwise
from dynaxla.hlo.graph import Value
from dynaxla.hlo.reductions import Combiner, from_keys, reduce_buffer, to_keys
from dynaxla.lowering.storing import stored
from dynaxla.targets.cpu.products import column_sums

# The most terms in one running total, whose error grows with their number. Along the minor axis
# each vector lane has a total of its own.
_LONGEST_MINOR_RUN = 4096
_LONGEST_MAJOR_RUN = 512

# For `_reduce_rows_in_parts`. Each part repeats the fused code of the operand, which must be large.
_PARTS, _WORTH_PARTS = 8, 2**14

_reduce_at_once = reduce_buffer.portable


@reduce_buffer.on("cpu")
def reduce_axis_by_axis(x: Value, along: Sequence[int], combiner: Combiner) -> Value:
    if 0 in x.extent:
        return _reduce_at_once(x, along, combiner)
    # Work in the order of memory, where a run of neighbouring axes is one axis.
    order = list(x.op.attributes.get("permutation", range(x.ndim)))
    x = shapes.transpose(x, [order.index(axis) for axis in range(x.ndim)])
    kept = [order[axis] for axis in range(x.ndim) if axis not in along]
    kept_extent = [x.extent[axis] for axis in sorted(kept)]
    long = [(axis not in kept, n) for axis, n in enumerate(x.extent) if n > 1]
    runs = [(key, math.prod(n for _, n in run)) for key, run in groupby(long, lambda p: p[0])]
    x = static.reshape(x, [length for _, length in runs])
    for axis in reversed(range(len(runs))):
        if runs[axis][0]:
            x = _reduce_axis(x, axis, combiner)
    return shapes.transpose(static.reshape(x, kept_extent), [sorted(kept).index(a) for a in kept])


def _reduce_axis(x: Value, axis: int, combiner: Combiner) -> Value:
    """XLA:CPU keeps one running total, which drifts on a long axis and is slow on a major one."""
    length = x.extent[axis]
    longest = _LONGEST_MINOR_RUN if axis == x.ndim - 1 else _LONGEST_MAJOR_RUN
    if length > longest:
        run = next((n for n in range(longest, longest // 16, -1) if length % n == 0), longest)
        whole = static.slice_axis(x, axis, 0, length - length % run)
        pieces = static.reshape(
            whole, [*x.extent[:axis], length // run, run, *x.extent[axis + 1 :]]
        )
        partial = _reduce_axis(pieces, axis + 1, combiner)
        # Without the barrier XLA merges the two reductions again.
        [partial] = barrier(partial)
        total = _reduce_axis(partial, axis, combiner)
        if length % run:
            rest = static.slice_axis(x, axis, length - length % run, length % run)
            total = elementwise(combiner, total, _reduce_axis(rest, axis, combiner))
        return total
    if combiner == "add" and x.dtype is dtypes.f32 and axis < x.ndim - 1 and length >= 16:
        before, after = math.prod(x.extent[:axis]), math.prod(x.extent[axis + 1 :])
        if after >= 8:
            rows = static.reshape(x, [before, length, after])
            return static.reshape(column_sums(rows), [*x.extent[:axis], *x.extent[axis + 1 :]])
    if combiner in ("maximum", "minimum") and _is_wide_and_tall(x, axis):
        return _reduce_rows_in_parts(x, axis, combiner)
    if combiner in ("maximum", "minimum") and x.dtype is dtypes.f32 and length >= 16:
        # A maximum of integers vectorizes; one of floats, which must keep NaN, does not.
        return from_keys(_reduce_at_once(to_keys(x, combiner), [axis], combiner))
    return _reduce_at_once(x, [axis], combiner)


def _is_wide_and_tall(x: Value, axis: int) -> bool:
    columns = math.prod(x.extent[axis + 1 :])
    return columns >= 8 and x.extent[axis] >= _PARTS and x.volume >= _WORTH_PARTS


def _reduce_rows_in_parts(x: Value, axis: int, combiner: Combiner) -> Value:
    """XLA reduces a major axis column by column. Whole rows, combined elementwise, vectorize."""
    rows, rest = divmod(x.extent[axis], _PARTS)
    starts = [part * rows for part in range(_PARTS)]
    # The leftover rows come in overlapping parts: a maximum or minimum may see a row twice.
    starts += [x.extent[axis] - rows - skipped for skipped in range(0, rest, rows)]
    parts = [static.slice_axis(x, axis, start, rows) for start in starts]
    combined = functools.reduce(functools.partial(elementwise, combiner), parts)
    return _reduce_axis(stored(combined), axis, combiner)
