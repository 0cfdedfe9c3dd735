"""Predict from a few calls which graphs another call would run, and with what sizes.

Calls that run the same graphs form a family. Within one, each symbol is taken to be linear in each
of the user's sizes. Nothing is predicted for a direction in which the family's calls do not differ.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction

from dynaxla.warmup.grid import Point
from dynaxla.warmup.probe import Visit

Values = tuple[int, ...]
Row = list[Fraction | int]


def _features(point: Point) -> list[int]:
    return [1, *point, *map(math.prod, itertools.combinations(point, 2))]


class _LinearFit:
    """Exact Gaussian elimination, a row at a time."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, Row]] = []

    def _reduced(self, row: Row) -> Row:
        for pivot, known in self._rows:
            if scale := row[pivot]:
                row = [own - scale * other for own, other in zip(row, known, strict=True)]
        return row

    def add(self, point: Point, results: Sequence[int]) -> bool:
        """Whether the results agree with all before."""
        features = _features(point)
        row = self._reduced([*features, *results])
        pivot = next((column for column in range(len(features)) if row[column]), None)
        if pivot is not None:
            scaled = (Fraction(entry, row[pivot]) for entry in row)
            self._rows.append((pivot, [int(f) if f.denominator == 1 else f for f in scaled]))
        return pivot is not None or not any(row)

    def at(self, point: Point) -> list[int] | None:
        features = _features(point)
        row = self._reduced([*features, *[0] * (len(self._rows[0][1]) - len(features))])
        if any(row[: len(features)]) or any(entry.denominator != 1 for entry in row):
            return None
        return [-int(entry) for entry in row[len(features) :]]


def _progression(first: Values, last: Values) -> list[Values]:
    """The finest even steps from one to the other, as a cache takes while it grows."""
    gaps = [end - start for start, end in zip(first, last, strict=True)]
    count = math.gcd(*gaps) or 1
    steps = range(count + any(gaps))
    return [tuple(a + gap // count * n for a, gap in zip(first, gaps, strict=True)) for n in steps]


class _Stretch:
    """Runs of one plan in one call, whose sizes change in even steps."""

    def __init__(self, visit: Visit, first: Values, last: Values) -> None:
        self.visit, self.ends = visit, (*first, *last)
        self._ready: set[Values] = set()

    def is_ready(self, ends: Sequence[int]) -> bool:
        names, half = list(self.visit.values), len(ends) // 2
        for values in _progression(tuple(ends[:half]), tuple(ends[half:])):
            if values not in self._ready:
                named = dict(zip(names, values, strict=True))
                if not (self.visit.graph.accepts(named) and self.visit.is_ready(named)):
                    return False
                self._ready.add(values)
        return True


def _stretches(visits: Sequence[Visit]) -> Iterator[_Stretch]:
    for visit in {visit.plan: visit for visit in visits}.values():
        runs = list(dict.fromkeys(tuple(v.values.values()) for v in visits if v.plan is visit.plan))
        if runs == _progression(runs[0], runs[-1]):
            yield _Stretch(visit, runs[0], runs[-1])
        else:
            yield from (_Stretch(visit, run, run) for run in runs)


class Forecast:
    def __init__(self) -> None:
        self._families: dict[Hashable, tuple[list[_Stretch], _LinearFit]] = {}

    def learn(self, point: Point, visits: Sequence[Visit]) -> tuple[Hashable, bool]:
        """The call's family, and whether the call agrees with the rest of that."""
        stretches = list(_stretches(visits))
        family = tuple(stretch.visit.plan for stretch in stretches)
        _, fit = self._families.setdefault(family, (stretches, _LinearFit()))
        return family, fit.add(point, [end for stretch in stretches for end in stretch.ends])

    def family_ready_for(self, point: Point) -> Hashable | None:
        """The family of a call at `point`, if that would compile nothing."""
        for family, (stretches, fit) in self._families.items():
            if (ends := fit.at(point)) is not None:
                rest = iter(ends)
                if all(s.is_ready(list(itertools.islice(rest, len(s.ends)))) for s in stretches):
                    return family
        return None
