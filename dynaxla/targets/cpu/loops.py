"""Two uses of XLA's `while` that the CPU's rules share."""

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
    """Call ``compute(start)`` for each of `count` blocks of `length` along `axis`.

    Its first `joined` results (all, if None) are concatenated along `axis`; the rest are summed.
    """

    def advance(done: Value, *totals: Value) -> list[Value]:
        pairs = list(zip(totals, compute(done), strict=True))
        written = [hlo.update_slice(total, axis, done, part) for total, part in pairs[:joined]]
        return [done + length, *written, *(total + part for total, part in pairs[joined:])]

    first = hlo.constant(0, hlo.i64)
    # Emitted only to learn the result types; nothing reads it.
    like = compute(first)
    joined = len(like) if joined is None else joined
    shapes = [hlo.replaced(x.shape, axis, count * length) for x in like[:joined]]
    shapes += [list(x.shape) for x in like[joined:]]
    zeros = [hlo.full(shape, 0, x.dtype) for shape, x in zip(shapes, like, strict=True)]
    return list(hlo.loop([first, *zeros], lambda done, *_: done < count * length, advance)[1:])


def replaced_if(is_wrong: Value, usual: Value, rare: Callable[[], Value]) -> Value:
    """``rare() if is_wrong else usual``, as a loop that runs at most once.

    With an `if`, XLA would move `usual` into a branch, and compute it on one thread.
    """

    def redo(_: Value, old: Value) -> list[Value]:
        return [hlo.as_value(False, hlo.pred), rare()]

    return hlo.loop([is_wrong, usual], lambda again, _: again, redo)[1]
