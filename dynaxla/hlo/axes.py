"""The packing of a symbolic axis: where its elements are in its padded buffer.

A plain axis is valid up to a prefix of its capacity. An axis made by merging others keeps each
factor padded separately, so that merging and splitting stay plain reshapes. Its padding is then
interleaved, and the `Size` carries the ordered factors.
"""

import math
from collections.abc import Iterable, Sequence

from dynaxla.errors import NeedsExact
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim, Shape, Size


def capacity(dim: Dim) -> int:
    """The length of the axis in the buffer: the most that `dim` can be."""
    if not isinstance(dim, Size):
        return dim
    if dim.factors:
        return math.prod(map(capacity, dim.factors))
    upper = sizes.bounds(dim)[1]
    if not math.isfinite(upper):
        raise NeedsExact(sizes.symbols_of(dim))
    return max(int(upper), 0)


def is_interleaved(dim: Dim) -> bool:
    return isinstance(dim, Size) and bool(dim.factors)


def as_prefix(dim: Dim) -> Dim:
    return Size(dim.terms) if isinstance(dim, Size) and dim.factors else dim


def factors_of(shape: Iterable[Dim]) -> list[Dim]:
    """The factors of `shape`, major first, in one normal form.

    A prefix of ``8*s`` is packed just as ``[s, 8]`` is, so constants are split off; neighbouring
    constants are multiplied and ones are dropped.
    """
    result: list[Dim] = []
    for dim in shape:
        parts = (dim.factors or sizes.split_constant(dim)) if isinstance(dim, Size) else (dim,)
        for part in parts:
            if isinstance(part, int) and result and isinstance(result[-1], int):
                result[-1] *= part
            elif not sizes.same(part, 1):
                result.append(part)
    return result


def merge(shape: Iterable[Dim]) -> Dim:
    """The axis that flattening `shape` gives, without moving any element."""
    factors = factors_of(shape)
    total = sizes.numel(factors)
    if isinstance(total, Size) and any(isinstance(factor, Size) for factor in factors[1:]):
        return Size(total.terms, tuple(factors))
    return total


def same_packing(a: Dim, b: Dim) -> bool:
    if is_interleaved(a) or is_interleaved(b):
        return sizes.same_shape(factors_of([a]), factors_of([b]))
    return sizes.same(a, b)


def regroup(shape: Sequence[Dim], target: Sequence[Dim]) -> Shape | None:
    """Give `target` the packings under which reshaping `shape` moves nothing, if there are any."""
    pending = factors_of(shape)
    result = []
    for dim in target:
        taken: list[Dim] = []
        while not sizes.same(sizes.numel(taken), dim):
            if not pending:
                return None
            missing = dim // sizes.numel(taken) if not sizes.same(sizes.numel(taken), 0) else 0
            head = pending[0]
            if isinstance(head, int) and isinstance(missing, int) and 1 < missing < head:
                if head % missing:
                    return None
                pending[0] = head // missing
                taken.append(missing)
            else:
                taken.append(pending.pop(0))
        result.append(merge(taken))
    return None if pending else tuple(result)
