"""Say which values XLA stores and which it fuses, where its own choice is slow or hungry."""

import math
import operator
from collections.abc import Iterable

from dynaxla import hlo
from dynaxla.hlo import Value


def stored(x: Value) -> Value:
    """`x`, computed once and laid out in row-major order; a barrier alone leaves XLA the layout."""
    # Without the first barrier, the loop that computes `x` would divide to find its indices.
    [shaped] = hlo.barrier(x.buffer)
    [flat] = hlo.barrier(hlo.reshape(shaped, [math.prod(x.extent)]))
    return hlo.reshape(flat, x.extent).labelled(x.shape)


def fused_sum(terms: Value, along: Iterable[int]) -> Value:
    """One plain reduction, in whose loop the terms are computed, so that none is stored."""
    return hlo.reduce_with(terms, hlo.identity("add", terms.dtype), along, operator.add)
