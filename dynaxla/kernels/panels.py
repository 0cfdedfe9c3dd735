"""``x @ weights``, for weights whose columns lie side by side: [batch, length, columns], or int4.

A panel is a few vectors of columns, and a block of the summed axis. Each input is broadcast, and
scales a row of the panel. If several tiles of rows need a panel, it is first unpacked to the stack.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynaxla.kernels import nibbles, tasks, vectors
from dynaxla.kernels.code import (
    CACHE_LINE,
    Code,
    Int,
    Pointer,
    Value,
    even_part,
    f32,
)
from dynaxla.kernels.formats import Format, GroupedInt4
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tiles import Tile

_VECTORS = 4
# The rows of a panel that is read as it is stored, and of one on the stack.
_BLOCK, _STAGED_BLOCK = GroupedInt4.SMALLEST_GROUP, 2 * GroupedInt4.SMALLEST_GROUP
# A task reads at least this much of each row of weights, for memory is slow on short stretches.
_STRETCH_BYTES = 512

Reader = Callable[[Int], Iterable[Value]]
"""From a position along the summed axis to that row of a panel, as float32."""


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
    group: Any
    """Of int4: the inputs that share a scale."""
    scale_columns: Any
    """Of int4: the columns of the scales, which may go on after the last whole block."""


def width_of(tile: Tile, weights: Format | GroupedInt4) -> int:
    """The columns of a panel. A product must have at least as many."""
    return weights.width if isinstance(weights, GroupedInt4) else _VECTORS * tile.lanes


@dataclass(frozen=True)
class Panels(Kernel):
    """Inputs and results are float32. The scales of int4 weights are the operand after them."""

    tile: Tile
    weights: Format | GroupedInt4
    rows: int
    is_staged: bool

    sizes_type = Sizes

    @property
    def name(self) -> str:
        return f"matmul_panels_{self.weights.name}_r{self.rows}{'s' * self.is_staged}"

    @property
    def buffer_count(self) -> int:
        return 3 + isinstance(self.weights, GroupedInt4)

    @property
    def width(self) -> int:
        return width_of(self.tile, self.weights)

    @property
    def block(self) -> int:
        return _STAGED_BLOCK if self.is_staged else _BLOCK

    def _packed(
        self, sizes: Sizes, stored: list[Pointer], column: Int, start: Int
    ) -> tuple[Pointer, list[tuple[Value, Value]]]:
        """A panel of int4 weights, and the scales of its rows from `start`."""
        weights = self.weights
        assert isinstance(weights, GroupedInt4)
        group = start // sizes.group * sizes.scale_columns
        at = stored[1].to(weights.scales.element) + (group + column) * 2
        for line in range(0, 2 * weights.width, CACHE_LINE // weights.scales.size):
            (at + 2 * weights.width + line).prefetch()
        return stored[0] + column * sizes.length // 2, weights.read_scales(at, self.tile.lanes)

    def _reader(
        self, sizes: Sizes, stored: list[Pointer], batch: Int, column: Int, start: Int
    ) -> Reader:
        """For the `_BLOCK` rows from `start`. It also prefetches what comes next."""
        weights, lanes = self.weights, self.tile.lanes
        if isinstance(weights, GroupedInt4):
            packed, scales = self._packed(sizes, stored, column, start)
            row_bytes = weights.width // 2

            def read_nibbles(k: Int) -> list[Value]:
                (packed + k * row_bytes + tasks.AHEAD_BYTES).prefetch()
                return weights.read(packed + k * row_bytes, scales, lanes)

            return read_nibbles

        corner = stored[0].to(weights.element) + batch * sizes.length * sizes.columns + column

        def read(k: Int) -> list[Value]:
            row = corner + k * sizes.columns
            for line in range(0, self.width, CACHE_LINE // weights.size):
                (row + sizes.columns * self.block + line).prefetch()
            return [weights.read(row + i, lanes) for i in range(0, self.width, lanes)]

        return read

    def _stage(self, code: Code, start: Int, stop: Int, reader: Callable[[Int], Reader]) -> Reader:
        panel, lanes = code.on_stack(f32, self.block * self.width), self.tile.lanes
        with code.loop(start, stop, _BLOCK) as first:
            read = reader(first)
            with code.loop(first, code.minimum(first + _BLOCK, stop)) as k:
                (panel + (k - start) * self.width).store_all(read(k))
        return lambda k: (
            (panel + (k - start) * self.width + i).load(lanes) for i in range(0, self.width, lanes)
        )

    @contextlib.contextmanager
    def _each_panel(self, code: Code, sizes: Sizes, part: tasks.Part) -> Iterator[tuple[Int, Int]]:
        """Its first row and column, in the order of memory."""
        down = code.loop(0, sizes.length, self.block)
        across = code.loop(part.first_column, part.column_stop, self.width)
        if isinstance(self.weights, GroupedInt4):
            with across as column, down as row:
                yield row, column
        else:
            with down as row, across as column:
                yield row, column

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        part, (x, *stored, out) = tasks.Part.begin(task, sizes, buffers[-1]), buffers
        x = x.to(f32) + part.batch * sizes.row_extent * sizes.length
        out = out.to(f32) + part.batch * sizes.row_extent * sizes.columns
        if self.is_staged or not isinstance(self.weights, GroupedInt4):
            return self._multiply(code, sizes, part, x, stored, out)
        rows = [x + index * sizes.length for index in part.rows_from(part.first_row, self.rows)]
        with code.loop(part.first_column, part.column_stop, self.width) as column:
            packed = functools.partial(self._packed, sizes, stored, column)
            totals = nibbles.scaled_sums(self.weights, self.tile, rows, sizes.length, packed)
            for i, own in enumerate(totals):
                with code.if_then(part.first_row + i < part.row_stop):
                    (out + (part.first_row + i) * sizes.columns + column).store_all(own)
            # Scaling late would turn an infinity into NaN.
            with code.if_then(nibbles.any_not_finite(code, totals), likely=False):
                panel = part._replace(first_column=column, column_stop=column + self.width)
                self._multiply(code, sizes, panel, x, stored, out)

    def _multiply(
        self,
        code: Code,
        sizes: Sizes,
        part: tasks.Part,
        x: Pointer,
        stored: list[Pointer],
        out: Pointer,
    ) -> None:
        lanes, width = self.tile.lanes, self.width
        with self._each_panel(code, sizes, part) as (start, wanted):
            stop = code.minimum(start + self.block, sizes.length)
            # A last, partial panel steps back, and must leave alone the columns that are done.
            column = code.minimum(wanted, part.column_stop - width)
            is_new = [code.lanes_from(wanted - column - i, lanes) for i in range(0, width, lanes)]

            def reader(first: Int) -> Reader:
                return self._reader(sizes, stored, part.batch, column, first)

            read = self._stage(code, start, stop, reader) if self.is_staged else reader(start)
            with code.loop(part.first_row, part.row_stop, self.rows) as row:
                rows = [x + index * sizes.length for index in part.rows_from(row, self.rows)]
                totals = vectors.outer_products(
                    code,
                    (start, stop),
                    (self.rows, width // lanes, lanes),
                    lambda i, k: (rows[i] + k).load(),
                    read,
                )
                for i, own in enumerate(totals):
                    corner = out + (row + i) * sizes.columns + column
                    with (
                        code.if_then(row + i < part.row_stop),
                        code.if_else(start > 0) as (later, first),
                    ):
                        with first:
                            corner.store_all(own)
                        with later:
                            for j, total in enumerate(own):
                                old = (corner + j * lanes).load(lanes)
                                new = code.select(is_new[j], code.fadd(old, total), old)
                                (corner + j * lanes).store(new)


Plan = tuple[Panels, Sizes]


def plan(
    tile: Tile,
    weights: Format | GroupedInt4,
    shape: tasks.Shape,
    group: int = 0,
    scale_columns: int = 0,
) -> Plan:
    width = width_of(tile, weights)
    assert shape.columns >= width
    rows = even_part(shape.rows, tile.rows * tile.columns * tile.lanes // width)
    if isinstance(weights, GroupedInt4):
        assert shape.batch == 1 and shape.columns % width == weights.width // 2 % tile.lanes == 0
        assert group % _BLOCK == shape.length % group == 0
        # Unpacking a weight takes as long as reading a byte.
        size, fewest = 1, width
    else:
        size, fewest = weights.size, _STRETCH_BYTES // weights.size
    cut = tasks.cut(shape, rows, width, shape.length * 4, size, fewest)
    kernel = Panels(tile, weights, rows, is_staged=shape.rows > rows)
    return kernel, Sizes(**cut._asdict(), group=group, scale_columns=scale_columns)
