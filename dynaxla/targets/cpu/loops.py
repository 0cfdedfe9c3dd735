"""Uses of XLA's loop that the CPU's forms share."""

from collections.abc import Callable, Sequence

from dynaxla import hlo
from dynaxla.hlo import Value


def in_loop(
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


def replaced_if(is_wrong: Value, usual: Value, rare: Callable[[], Value]) -> Value:
    """`usual`, or else ``rare()`` by a loop that runs at most once.

    In a branch, XLA would compute `usual` on one thread.
    """

    def redo(_: Value, old: Value) -> list[Value]:
        return [hlo.as_value(False, hlo.pred), rare()]

    return hlo.loop([is_wrong, usual], lambda again, _: again, redo)[1]
