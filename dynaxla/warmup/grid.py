"""The combinations of sizes that a warm-up considers."""

import itertools
import math
from collections.abc import Iterator, Sequence

Point = tuple[int, ...]

# Predicting a call takes a fraction of a millisecond, so this many take seconds.
_MOST_PREDICTED = 20_000
# Small, so that tracing calls are cheap; and odd, so that they equal few of a model's own sizes,
# which Dynamo would take for a rule.
_UNREMARKABLE = (5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27)


def _thinned(span: range, ratio: float) -> list[int]:
    """Both ends, and sizes in between that grow by `ratio`. Descending."""
    sizes, size = {span[-1], *span[:3]}, span[0]
    while size < span[-1]:
        sizes.add(size)
        size = max(size + 1, int(size * ratio))
    return sorted(sizes, reverse=True)


def sample(spans: Sequence[range], most: int) -> list[Point]:
    """All points if there are at most `most`, else about that many. The largest come first."""
    axes: list[Sequence[int]] = [span[::-1] for span in spans]
    for ratio in (1.01, 1.03, 1.06, 1.12, 1.25, 1.5, 2):
        if math.prod(map(len, axes)) > most:
            axes = [_thinned(span, ratio) for span in spans]
    return list(itertools.product(*axes))


def to_predict(spans: Sequence[range]) -> list[Point]:
    """A sample, and every size of each axis with the others at their ends."""
    points = dict.fromkeys(sample(spans, _MOST_PREDICTED))
    for axis, span in enumerate(spans):
        ends = [(other[-1], other[0]) for other in spans]
        line = sample([span], _MOST_PREDICTED // 4)
        points |= dict.fromkeys(itertools.product(*ends[:axis], *zip(*line), *ends[axis + 1 :]))  # noqa: B905
    return list(points)


def to_trace(spans: Sequence[range]) -> Iterator[Point]:
    """Calls that take Dynamo to its most general graphs: every size changes, twice.

    Sizes 0 and 1 have graphs of their own. They come last, when the other axes are dynamic.
    """
    choices = []
    for axis, span in enumerate(spans):
        general = range(max(span[0], 2), span[-1] + 1)
        wanted = _UNREMARKABLE[3 * axis % len(_UNREMARKABLE) :][:3]
        if general and not all(size in general for size in wanted):
            wanted = tuple(general[(axis + step) % len(general)] for step in range(3))
        special = [(size,) * 3 for size in (1, 0) if size in span]
        choices.append([wanted, *special] if general else special)
    for combination in itertools.product(*choices):
        yield from dict.fromkeys(zip(*combination, strict=True)) if spans else [()]
