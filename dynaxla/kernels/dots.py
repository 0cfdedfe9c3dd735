"""``x @ weights.T``, for weights as a linear layer stores them: [batch, columns, length].

Both operands are read along the summed axis, so nothing is packed or transposed. Each result is a
vector of partial sums until the end of a block, when its lanes are added up.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite import ir

from dynaxla.kernels import tasks, vectors
from dynaxla.kernels.code import (
    CACHE_LINE,
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    even_part,
    f32,
    i32,
    zeros,
)
from dynaxla.kernels.formats import Format
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tiles import Tile

SHORTEST = 64
"""A last, partial vector is read as the whole one that ends with it, so a row must hold one."""
# What a tile reads in one block of the summed axis fits any first-level cache.
_BLOCK_BYTES = 30 * 1024
# Weights that are read only once need no cache, but a longer sum would lose accuracy.
_LONGEST_BLOCK = 2048
_PAGE, _CACHED_BYTES = 4096, 512 * 1024


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    rows: Any
    """Those after them are padding, which is not read, and gives zeros."""
    row_extent: Any
    columns: Any
    length: Any
    task_rows: Any
    task_columns: Any
    block: Any
    fetched: Any
    """The bytes of weights to prefetch with each step."""


@dataclass(frozen=True)
class Dots(Kernel):
    """Inputs are float32, or in the format of the weights. Two int8 operands give int32."""

    tile: Tile
    inputs: Format
    weights: Format
    has_instruction: bool
    """Whether to use the tile's dot instruction for that format."""
    rows: int
    columns: int
    prefetches: int
    """In each step."""

    sizes_type = Sizes
    buffer_count = 3

    @property
    def name(self) -> str:
        formats = f"{self.inputs.name}_{self.weights.name}{'_dot' * self.has_instruction}"
        return f"matmul_{formats}_{self.rows}x{self.columns}p{self.prefetches}"

    @property
    def features(self) -> tuple[str, ...]:
        extra = [self.tile.dots[self.weights.name].feature] if self.has_instruction else []
        return (*self.tile.features, *extra)

    @property
    def total(self) -> ir.Type:
        return i32 if self.inputs.name == "i8" else f32

    @property
    def step(self) -> int:
        """The elements of a row that one vector of totals takes at a time."""
        if self.has_instruction:
            return self.tile.lanes * 4 // self.weights.size
        return self.tile.lanes * (2 if self.total == i32 else 1)

    def _add_products(self, code: Code, total: Value, x: Value, weights: Value) -> Value:
        if self.has_instruction:
            return self.tile.dots[self.weights.name](code, total, x, weights)
        if self.total == f32:
            x, weights = self.inputs.widen(code, x), self.weights.widen(code, weights)
            return code.multiply_add(x, weights, total)
        return code.add(total, vectors.pair_products(code, x, weights))

    def _sweep(
        self,
        rows: list[Pointer | None],
        columns: list[Pointer],
        span: tuple[Int, Int],
        initial: list[Value],
        ahead: tuple[Variable, Int] | None = None,
    ) -> list[Value]:
        """The totals of each row with each column. None stands for a row of zeros."""
        code, (start, stop) = columns[0].code, span
        totals = [[Variable(code, value) for value in initial] for _ in rows]

        def add(k: Int, mask: Value | None) -> None:
            def read(row: Pointer | None) -> Value:
                if row is None:
                    return zeros(self.inputs.element, self.step)
                vector = (row + k).load(self.step)
                return vector if mask is None else code.select(mask, vector, vector.type(None))

            xs = [read(row) for row in rows]
            for position, column in enumerate(columns):
                weights = read(column)
                for x, own in zip(xs, totals, strict=True):
                    own[position].value = self._add_products(code, own[position].value, x, weights)

        rest = (stop - start) % self.step
        with code.loop(start, stop - rest, self.step) as k:
            if ahead:
                cursor, stride = Pointer(code, ahead[0].value), ahead[1]
                for line in range(self.prefetches):
                    (cursor + line * CACHE_LINE).prefetch()
                ahead[0].value = (cursor + stride).value
            add(k, None)
        with code.if_then(rest > 0, likely=False):
            add(stop - self.step, code.lanes_from(rest * -1 + self.step, self.step))
        return [total.value for own in totals for total in own]

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        width, length = self.columns, sizes.length
        part = tasks.Part.begin(task, sizes, buffers[-1])
        x = buffers[0].to(self.inputs.element) + part.batch * sizes.row_extent * length
        weights = buffers[1].to(self.weights.element) + part.batch * sizes.columns * length
        out = buffers[2].to(self.total) + part.batch * sizes.row_extent * sizes.columns
        distance = length * width + tasks.AHEAD_BYTES // self.weights.size

        with code.loop(part.first_column, part.column_stop, width) as wanted:
            # A last, partial tile steps back, and computes some columns again.
            column = code.minimum(wanted, part.column_stop - width)
            columns = [weights + (column + i) * length for i in range(width)]
            ahead = Variable(code, (columns[0] + distance).value), sizes.fetched
            with code.loop(0, length, sizes.block) as start:
                span = start, code.minimum(start + sizes.block, length)
                initial = [zeros(self.total, self.tile.lanes)] * width
                if self.has_instruction and self.tile.dots[self.weights.name].is_left_unsigned:
                    # Each input is then taken for 128 more, which zeros show the effect of.
                    initial = [code.neg(v) for v in self._sweep([None], columns, span, initial)]
                with code.loop(part.first_row, part.row_stop, self.rows) as row:
                    rows = [x + index * length for index in part.rows_from(row, self.rows)]
                    sums = vectors.sums(code, self._sweep([*rows], columns, span, initial, ahead))
                    for i in range(self.rows):
                        with code.if_then(row + i < part.row_stop):
                            at = out + (row + i) * sizes.columns + column
                            result = Variable(code, code.part(sums, i * width, width))
                            with code.if_then(start > 0):
                                result.value = code.plus(result.value, at.load(width))
                            at.store(result.value)


Plan = tuple[Dots, Sizes]


def _is_one_stream(shape: tasks.Shape, weights: Format) -> bool:
    """Whether to read one row after another: several in one page confuse the CPU's prefetcher.

    That takes a single total, which keeps up with memory only if the weights need no widening.
    """
    row_bytes = shape.length * weights.size
    return _PAGE // 4 <= row_bytes < _PAGE and row_bytes * shape.columns > _CACHED_BYTES


def plan(
    tile: Tile, inputs: Format, weights: Format, has_instruction: bool, shape: tasks.Shape
) -> Plan:
    assert shape.length >= SHORTEST and shape.columns >= tile.columns
    rows, columns = even_part(shape.rows, tile.rows), tile.columns
    if rows == 1 and inputs is weights and weights.name != "i8" and _is_one_stream(shape, weights):
        columns = 1
    kernel = Dots(tile, inputs, weights, has_instruction, rows, columns, prefetches=0)
    cut = tasks.cut(shape, rows, columns, shape.length * inputs.size, weights.size)
    passes = ceil_div(cut.task_rows, rows)
    # The passes over one tile of weights share the fetching of the next.
    fetched = ceil_div(columns * kernel.step * weights.size, passes)
    tile_bytes = rows * inputs.size + columns * weights.size
    longest = _BLOCK_BYTES // tile_bytes if passes > 1 else _LONGEST_BLOCK
    block = even_part(shape.length, longest, kernel.step)
    sizes = Sizes(**cut._asdict(), block=block, fetched=fetched)
    return replace(kernel, prefetches=ceil_div(fetched, CACHE_LINE)), sizes
