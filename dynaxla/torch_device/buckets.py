"""Outside a graph, a number is a constant until its place in an op has seen a few values."""

import collections
from collections.abc import Hashable, Iterable

_CONSTANTS_PER_PLACE = 2

_seen: collections.defaultdict[Hashable, set[object]] = collections.defaultdict(set)
_of_weights: set[int] = set()


def note_weight(shape: Iterable[int]) -> None:
    """One op meets weights of many sizes, none of which will change."""
    _of_weights.update(shape)


def keeps_changing(place: Hashable, value: object) -> bool:
    if len(seen := _seen[place]) < _CONSTANTS_PER_PLACE:
        seen.add(value)
    return value not in seen


def is_changing_size(place: Hashable, size: int) -> bool:
    return size not in _of_weights and keeps_changing(place, size)


def capacity(size: int, elements: int) -> int:
    """For an op whose largest tensor has so many `elements`: coarse where padding is cheap."""
    power = max((size - 1).bit_length(), 4)
    if elements <= 2**13:
        return 1 << power + power % 2
    return 3 << power - 2 if elements > 2**20 and size <= 3 << power - 2 else 1 << power
