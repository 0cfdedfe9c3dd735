"""Layer norm of the true rows of [rows, width], each of which is read from memory once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynaxla.kernels import vectors
from dynaxla.kernels.code import Code, Int, Pointer, Value, Variable, f32, i32, zeros
from dynaxla.kernels.formats import Format
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tasks import Rows, threads_for
from dynaxla.kernels.tiles import Tile

WIDEST = 16_384
"""A longer sum would lose accuracy."""
_TASK_ELEMENTS = 16_384


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    rows: Rows
    """Padding is neither read nor written."""
    task_rows: Any
    width: Any
    """A multiple of `step_of` the tile."""


def step_of(tile: Tile) -> int:
    """Four totals hide the latency of an addition."""
    return 4 * tile.lanes


@dataclass(frozen=True)
class LayerNorm(Kernel):
    """From `x`, and float32 `weight`, `bias` and `eps`, to the result, the means and the rstds."""

    tile: Tile
    format: Format

    sizes_type = Sizes
    buffer_count = 7

    @property
    def name(self) -> str:
        return f"layer_norm_{self.format.name}"

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        x, weight, bias, eps, out, means, rstds = buffers
        step, lanes, element = step_of(self.tile), self.tile.lanes, self.format.element

        def mean(term: Callable[[Int], Value]) -> Value:
            total = Variable(code, zeros(f32, step))
            with code.loop(0, sizes.width, step) as at:
                total.value = code.fadd(total.value, term(at))
            a, b, c, d = (code.part(total.value, i, lanes) for i in range(0, step, lanes))
            folded = vectors.sums(code, [code.fadd(code.fadd(a, b), code.fadd(c, d))])
            width = code.sitofp(sizes.width.value, f32)
            return code.fdiv(code.extract_element(folded, i32(0)), width)

        first = task * sizes.task_rows
        with code.loop(first, code.minimum(first + sizes.task_rows, sizes.rows.true)) as index:
            row = sizes.rows.place(index)
            source, target = (buffer.to(element) + row * sizes.width for buffer in (x, out))
            centre = mean(lambda at: self.format.read(source + at, step))

            def centred(at: Int) -> Value:
                return code.fsub(self.format.read(source + at, step), code.splat(centre, step))

            variance = mean(lambda at: code.fmul(distance := centred(at), distance))
            spread = code.external("llvm.sqrt.f32", f32, code.fadd(variance, eps.to(f32).load()))
            rstd = code.fdiv(f32(1.0), spread)
            with code.loop(0, sizes.width, step) as at:
                scale, shift = ((each.to(f32) + at).load(step) for each in (weight, bias))
                y = code.multiply_add(code.fmul(centred(at), code.splat(rstd, step)), scale, shift)
                (target + at).store(self.format.narrow(code, y))
            (means.to(f32) + row).store(centre)
            (rstds.to(f32) + row).store(rstd)


def plan(
    tile: Tile, format_: Format, rows: Rows, row_extent: int, width: int
) -> tuple[LayerNorm, Sizes]:
    assert width <= WIDEST and width % step_of(tile) == 0
    task_rows, threads = _TASK_ELEMENTS // width, threads_for(4 * row_extent * width)
    count = (rows.true + task_rows - 1) // task_rows
    return LayerNorm(tile, format_), Sizes(count, threads, rows, task_rows, width)
