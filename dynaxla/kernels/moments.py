"""The sums of batch and group norm over the rows of [rows, channels], in one pass over memory.

A task has a block of rows that fits the cache, and results of its own, which the caller adds up.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynaxla.kernels.code import Code, Int, Pointer, Value, ceil_div, even_part, f32, i64
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tasks import threads_for
from dynaxla.kernels.tiles import Tile
from dynaxla.kernels.vectors import Span

_BLOCK_BYTES = 128 * 1024
# With fewer rows the results would be large, and with more a sum would lose accuracy.
_FEWEST_ROWS, _MOST_ROWS = 32, 256
_UNROLLED = 4

Read = Callable[[Pointer], Value]


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    rows: Any
    """Those after them are padding, which is not read."""
    block: Any
    channels: Any


@dataclass(frozen=True)
class Moments(Kernel):
    """From `x` to the sums of `x`, and of its squared distances from the block's own mean.

    With `is_gradient`, from `x`, `grad` and `mean` to the sums of `grad` and ``grad * (x - mean)``.
    Each block has its own row of `mean`.
    """

    tile: Tile
    is_gradient: bool

    sizes_type = Sizes
    buffer_count = 5

    @property
    def name(self) -> str:
        return f"moments{'_gradient' * self.is_gradient}"

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        lanes, channels, first = self.tile.lanes, sizes.channels, task * sizes.block
        count = code.minimum(code.maximum(sizes.rows - first, 0), sizes.block)
        x, *others = (buffer.to(f32) for buffer in buffers[: 5 if self.is_gradient else 3])
        x, (sums, products) = x + first * channels, (r + task * channels for r in others[-2:])

        def add_up(into: Pointer, term: Callable[[Read, Int], Value]) -> None:
            """`term` gets a function that reads at the current columns, and a row's offset."""
            into.clear(channels * 4)
            whole = count - count % _UNROLLED
            for start, stop, step in ((Int(code, i64(0)), whole, _UNROLLED), (whole, count, 1)):
                with code.loop(start, stop, step) as row, code.loop(0, channels, lanes) as column:
                    for span in Span.cases(channels - column, lanes, 1):

                        def read(at: Pointer, span: Span = span) -> Value:
                            return span.load(at + column)[0]

                        terms = [term(read, (row + i) * channels) for i in range(step)]
                        total = code.fadd(read(into), functools.reduce(code.fadd, terms))
                        span.store(into + column, [total])

        if self.is_gradient:
            grad, mean = others[0] + first * channels, others[1] + task * channels
            add_up(sums, lambda read, row: read(grad + row))
            add_up(
                products,
                lambda read, row: code.fmul(read(grad + row), code.fsub(read(x + row), read(mean))),
            )
            return
        share = code.splat(code.fdiv(f32(1.0), code.sitofp(count.value, f32)), lanes)

        def square(read: Read, row: Int) -> Value:
            distance = code.fsub(read(x + row), code.fmul(read(sums), share))
            return code.fmul(distance, distance)

        add_up(sums, lambda read, row: read(x + row))
        add_up(products, square)


def plan(
    tile: Tile, is_gradient: bool, rows: int, channels: int, run: int = 0
) -> tuple[Moments, Sizes]:
    """With `run`, no block crosses a multiple of so many rows."""
    most = min(max(_BLOCK_BYTES // (4 * channels), _FEWEST_ROWS), _MOST_ROWS)
    block = next(n for n in range(most, 0, -1) if run % n == 0) if run else even_part(rows, most)
    cut = ceil_div(rows, block), threads_for(4 * rows * channels), rows, block, channels
    return Moments(tile, is_gradient), Sizes(*cut)
