"""The gradient of a convolution's weights: a sum over all rows, for each tap and pair of channels.

A task has one panel, a block of taps and input channels, and one part of the rows. The parts depend
on the shapes alone, and each has a result of its own, so the order of the sum never changes.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from dynaxla.kernels import vectors
from dynaxla.kernels.code import (
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    even_part,
    f32,
    f64,
    i64,
    like,
    zeros,
)
from dynaxla.kernels.convolution import windows
from dynaxla.kernels.convolution.columns import BLOCK, Channels, Columns, Panel
from dynaxla.kernels.convolution.windows import Geometry, Windows
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tasks import PRODUCTS_PER_BYTE, threads_for
from dynaxla.kernels.tiles import Tile
from dynaxla.kernels.vectors import Span

# These rows of a panel of the output's gradient are staged, and stay in the first-level cache.
_ROWS = 96
# Enough to share evenly among threads, unless a part would then have fewer rows than this.
_WANTED_TASKS, _FEWEST_ROWS = 32, 8 * _ROWS
# A block has fewer taps rather than fewer channels than this.
_FEWEST_CHANNELS = 24
# With one channel to a group, a tile takes several taps, to have enough sums under way.
_DEPTHWISE_TAPS = 3


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    parts: Any
    part_rows: Any
    block_taps: Any
    block_channels: Any
    geometry: Geometry
    channels: Channels


@dataclass(frozen=True)
class WeightGradient(Kernel):
    """From the input and the output's gradient to [parts, outputs, inputs of a group, taps]."""

    tile: Tile
    columns: Columns
    channels: int
    """The inputs in a tile."""

    sizes_type = Sizes
    buffer_count = 3

    @property
    def name(self) -> str:
        return f"convolution_weight_gradient_{self.columns.name}c{self.channels}"

    @property
    def taps(self) -> int:
        """In a tile."""
        return _DEPTHWISE_TAPS if self.columns.narrow_group == 1 else 1

    @property
    def total(self) -> ir.Type:
        """With so few inputs, eager adds in short runs, and a tile has registers to spare."""
        return f64 if self.channels <= 2 and not self.columns.narrow_group else f32

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        _Task(self, code, task, sizes, [buffer.to(f32) for buffer in buffers]).write()


class _Task:
    def __init__(
        self, kernel: WeightGradient, code: Code, task: Int, sizes: Sizes, buffers: list[Pointer]
    ) -> None:
        self.kernel, self.code, self.sizes, self.columns = kernel, code, sizes, kernel.columns
        self.x, self.grad, self.out = buffers
        self.windows = Windows(code, sizes.geometry, Int(code, i64(0)), Int(code, i64(_ROWS)))
        width, inputs, taps = self.columns.width, sizes.channels.inputs, sizes.geometry.taps
        # [channels, taps, width], with room for the last transposition to read past them.
        self.sums = code.on_stack(f32, (BLOCK + self.columns.lanes) * width)
        self.staged, self.zeros = code.on_stack(f32, _ROWS * width), code.zeros_on_stack(width + 8)

        channel_blocks = (inputs + sizes.block_channels - 1) // sizes.block_channels
        tap_blocks = (taps + sizes.block_taps - 1) // sizes.block_taps
        self.first_channel, rest = (
            task % channel_blocks * sizes.block_channels,
            task // channel_blocks,
        )
        self.first_tap, rest = rest % tap_blocks * sizes.block_taps, rest // tap_blocks
        self.channels = code.minimum(inputs - self.first_channel, sizes.block_channels)
        self.taps = code.minimum(taps - self.first_tap, sizes.block_taps)
        panels = self.columns.panels(sizes.channels)
        self.part, self.number = rest // panels, rest % panels

    def write(self) -> None:
        code, sizes, columns, table = self.code, self.sizes, self.columns, self.windows
        panel, start = columns.panel(sizes.channels, self.number), self.part * sizes.part_rows
        stop = code.minimum(start + sizes.part_rows, sizes.geometry.batch * table.image_rows)
        self.sums.clear((self.channels * self.taps + columns.lanes) * (4 * columns.width))
        table.choose_taps(self.first_tap, self.taps)
        with code.loop(start, stop, _ROWS) as first:
            rows = code.minimum(stop - first, _ROWS)
            table.locate(first, rows, self.taps)
            for span in Span.cases(panel.width, columns.lanes, columns.vectors):
                with code.loop(0, rows) as row:
                    values = span.load(self.grad + table.output(row) + panel.output)
                    (self.staged + row * columns.width).store_all(values)
            with (
                code.loop(0, self.channels, self.kernel.channels) as channel,
                code.loop(0, self.taps, self.kernel.taps) as tap,
            ):
                self._add_tile(self.x + panel.input, rows, channel, tap)
        self._store(panel)

    def _add_tile(self, x: Pointer, rows: Int, wanted: Int, first_tap: Int) -> None:
        code, kernel, columns = self.code, self.kernel, self.columns
        lanes, whole = columns.lanes, Span(code, columns.lanes, columns.vectors)
        # A last, partial tile steps back or repeats a tap, and drops the sums that are not its own.
        first = code.minimum(wanted, self.channels - kernel.channels)
        taps = [code.minimum(first_tap + i, self.taps - 1) for i in range(kernel.taps)]
        totals = {
            (i, k): [Variable(code, zeros(kernel.total, lanes)) for _ in range(columns.vectors)]
            for i in range(kernel.taps)
            for k in range(kernel.channels)
        }

        def inputs(start: Pointer, k: int) -> list[Value]:
            if columns.narrow_group:
                return [columns.picked(code, v, k) for v in whole.load(start)]
            return [code.splat((start + k).load(), lanes)] * columns.vectors

        x = x + self.first_channel + first
        with code.loop(0, rows) as row:
            grads = whole.load(self.staged + row * columns.width)
            starts = [self.windows.input(tap, row, x, self.zeros) for tap in taps]
            for (i, k), own in totals.items():
                for total, a, b in zip(own, inputs(starts[i], k), grads, strict=True):
                    a, b = (code.fpext(v, like(v, kernel.total)) for v in (a, b))
                    total.value = code.multiply_add(a, b, total.value)
        for (i, k), own in totals.items():
            with code.if_then(code.and_(first + k >= wanted, first_tap + i < self.taps)):
                sums = self.sums + ((first + k) * self.taps + taps[i]) * columns.width
                sums.add_all(code.fptrunc(total.value, like(total.value, f32)) for total in own)

    def _store(self, panel: Panel) -> None:
        code, lanes, width = self.code, self.columns.lanes, self.columns.width
        (groups, inputs, outputs), taps = self.sizes.channels, self.sizes.geometry.taps
        corner = (self.part * groups * outputs + panel.output) * inputs + self.first_channel
        out = self.out + corner * taps + self.first_tap
        # A panel that stepped back leaves the repeated columns to their own task.
        repeated = self.number * width - panel.column if self.columns.narrow_group else 0
        # With all their taps, the channels follow one another in a single run.
        total, square = self.channels * self.taps, code.on_stack(f32, lanes * lanes)
        length = code.choose(self.taps.equals(taps), total, self.taps)
        with (
            code.loop(0, panel.width, lanes) as column,
            code.loop(0, total // length) as run,
            code.loop(0, length, lanes) as k,
        ):
            sums = self.sums + (run * length + k) * width + column
            rows = [(sums + i * width).load(lanes) for i in range(lanes)]
            square.store_all(vectors.transposed(code, rows))
            stop = code.minimum(column + lanes, panel.width)
            for span in Span.cases(length - k, lanes, 1):
                with code.loop(code.maximum(column, repeated), stop) as i:
                    values = [(square + (i - column) * lanes).load(lanes)]
                    span.store(out + (i * inputs + run) * taps + k, values)


def plan(tile: Tile, geometry: Geometry, channels: Channels) -> tuple[WeightGradient, Sizes]:
    assert geometry.fits and geometry.phases == 1
    columns = Columns.of(tile, channels)
    channels, inputs = columns.regrouped(channels), channels.inputs
    most = min(tile.rows * tile.columns // columns.vectors, windows.MOST_TILE_ROWS, inputs)
    kernel = WeightGradient(tile, columns, columns.narrow_group or most)

    most_taps = min(BLOCK // min(inputs, _FEWEST_CHANNELS), windows.MOST_TAPS)
    block_taps = even_part(geometry.taps, most_taps)
    assert windows.most_table_rows(block_taps) >= _ROWS
    block_channels = BLOCK // block_taps
    if block_channels < inputs:
        whole_tiles = block_channels - block_channels % kernel.channels
        block_channels = even_part(inputs, whole_tiles, kernel.channels)

    blocks = ceil_div(geometry.taps, block_taps) * ceil_div(inputs, block_channels)
    blocks *= columns.panels(channels)
    wanted = ceil_div(geometry.most_rows, ceil_div(_WANTED_TASKS, blocks))
    part_rows = even_part(geometry.most_rows, max(wanted, _FEWEST_ROWS))
    parts = ceil_div(geometry.most_rows, part_rows)
    products = geometry.most_rows * geometry.taps * math.prod(channels)
    cut = (
        parts * blocks,
        threads_for(products / PRODUCTS_PER_BYTE),
        parts,
        part_rows,
        block_taps,
        block_channels,
    )
    return kernel, Sizes(*cut, geometry, channels)
