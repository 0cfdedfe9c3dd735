"""A convolution, or a transposed one.

A task has some rows of one phase, and some panels. It stages each block of a panel's weights once,
passes all its rows by that, and keeps their partial sums on the stack.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from dynaxla.kernels.code import (
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    even_part,
    f32,
    zeros,
)
from dynaxla.kernels.convolution import epilogue, windows
from dynaxla.kernels.convolution.columns import BLOCK, Channels, Columns, Panel
from dynaxla.kernels.convolution.weights import Block, Strides
from dynaxla.kernels.convolution.windows import Geometry, Windows
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tasks import PRODUCTS_PER_BYTE, threads_for
from dynaxla.kernels.tiles import Tile
from dynaxla.kernels.vectors import Span

# With this many rows in a task, staging its weights takes a few hundredths of its time.
_MOST_ROWS = 264
_FEWEST_ROWS = 48
# A task's rows of inputs and outputs should stay in a second-level cache while the panels pass.
_ROW_BYTES = 256 * 1024
# Enough to share evenly among threads, unless a task would then multiply fewer numbers than this.
_WANTED_TASKS, _FEWEST_PRODUCTS = 32, 2**18
# A block has fewer taps rather than fewer channels than this, which are its innermost loop.
_FEWEST_CHANNELS = 16
# With more, a depthwise convolution waits for arithmetic rather than for memory.
_FEW_TAPS = 9
_UNROLLED = 4


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    row_tasks: Any
    panel_tasks: Any
    task_rows: Any
    task_panels: Any
    block_taps: Any
    block_channels: Any
    geometry: Geometry
    channels: Channels
    strides: Strides


@dataclass(frozen=True)
class Forward(Kernel):
    """Takes the input, the weights, and the epilogue's buffers. The batch's padding gives zeros."""

    tile: Tile
    columns: Columns

    sizes_type = Sizes
    buffer_count = 3 + epilogue.BUFFER_COUNT

    @property
    def name(self) -> str:
        return f"convolution_{self.columns.name}"

    @property
    def rows(self) -> int:
        totals = self.tile.rows * self.tile.columns
        return min(totals // self.columns.vectors, windows.MOST_TILE_ROWS)

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        _Task(self, code, task, sizes, [buffer.to(f32) for buffer in buffers]).write()


class _Task:
    def __init__(
        self, kernel: Forward, code: Code, task: Int, sizes: Sizes, buffers: list[Pointer]
    ) -> None:
        self.code, self.sizes, self.columns, self.rows = code, sizes, kernel.columns, kernel.rows
        self.x, weights, *others, self.out = buffers
        self.block = Block(code, self.columns, weights, sizes.strides)
        self.epilogue = epilogue.Epilogue(code, self.columns, others)
        self.sums = code.on_stack(f32, _MOST_ROWS * self.columns.width)
        self.zeros = code.zeros_on_stack(BLOCK)

        rest, across = task // sizes.panel_tasks, task % sizes.panel_tasks
        self.windows = Windows(code, sizes.geometry, rest // sizes.row_tasks, sizes.task_rows)
        self.first_row = rest % sizes.row_tasks * sizes.task_rows
        self.true_rows, self.all_rows = (
            code.minimum(
                code.maximum(images * self.windows.image_rows - self.first_row, 0), sizes.task_rows
            )
            for images in (sizes.geometry.batch, sizes.geometry.batch_extent)
        )
        self.first_panel = across * sizes.task_panels
        # The last task takes the remainder too, so that a panel that steps back stays in its task.
        self.panel_stop = code.choose(
            across.equals(sizes.panel_tasks - 1),
            self.columns.panels(sizes.channels),
            self.first_panel + sizes.task_panels,
        )

    def write(self) -> None:
        code, sizes, table = self.code, self.sizes, self.windows
        with code.loop(self.first_panel, self.panel_stop) as number:
            panel = self.columns.panel(sizes.channels, number)
            self.epilogue.stage(panel)
            # A phase without taps must still be written.
            with code.loop(0, code.maximum(table.taps, 1), sizes.block_taps) as first_tap:
                taps = code.minimum(table.taps - first_tap, sizes.block_taps)
                with code.if_then(code.or_(number.equals(self.first_panel), taps < table.taps)):
                    table.choose_taps(first_tap, taps)
                    table.locate(self.first_row, self.all_rows, taps)
                inputs = code.choose(self.true_rows > 0, sizes.channels.inputs, 0)
                with code.loop(0, inputs, sizes.block_channels) as first:
                    count = code.minimum(inputs - first, sizes.block_channels)
                    is_last = code.and_(first_tap + taps >= table.taps, first + count >= inputs)
                    self.block.stage(panel, table, taps, first, count)
                    self._pass_rows(panel, taps, first, count, first_tap + first > 0, is_last)
            # So that the padding shows no old memory.
            with code.loop(self.true_rows, self.all_rows) as row:
                (self.out + table.output(row) + panel.output).clear(panel.width * 4)

    def _pass_rows(
        self, panel: Panel, taps: Int, first: Int, channels: Int, has_sums: Value, is_last: Value
    ) -> None:
        code, width = self.code, self.columns.width
        with code.loop(0, self.true_rows, self.rows) as row:
            stop = code.minimum(row + self.rows, self.true_rows)
            with code.if_then(is_last), code.loop(row, stop) as i:
                offset = self.windows.output(i) + panel.output
                (self.out + offset).prefetch(width)
                self.epilogue.prefetch(offset)
            totals = self._multiply(self.x + panel.input + first, row, taps, channels)
            # Finished sums all pass through one place, which stays in the first-level cache.
            is_only = code.and_(is_last, code.not_(has_sums))
            sums = self.sums + code.choose(is_only, 0, row) * width
            with code.if_else(has_sums) as (later, earliest):
                with later:
                    sums.add_all(totals)
                with earliest:
                    sums.store_all(totals)
            with code.if_then(is_last):
                self._finish(panel, row, sums)

    def _multiply(self, x: Pointer, row: Int, taps: Int, channels: Int) -> list[Value]:
        code, columns = self.code, self.columns
        lanes, whole = columns.lanes, Span(code, columns.lanes, columns.vectors)
        totals = [
            [Variable(code, zeros(f32, lanes)) for _ in range(columns.vectors)]
            for _ in range(self.rows)
        ]

        def add(own: list[Variable], inputs: list[Value], weights: list[Value]) -> None:
            for total, a, b in zip(own, inputs, weights, strict=True):
                total.value = code.multiply_add(a, b, total.value)

        with code.loop(0, taps) as tap:
            staged = self.block.staged + tap * channels * columns.width
            starts = [self.windows.input(tap, row + i, x, self.zeros) for i in range(self.rows)]
            if group := columns.narrow_group:
                with code.if_then(taps <= _FEW_TAPS):
                    # The same positions in the next panel. The CPU foresees only runs of memory.
                    for start in starts:
                        (start + columns.width).prefetch(columns.width)
                each = [whole.load(staged + k * columns.width) for k in range(group)]
                for own, start in zip(totals, starts, strict=True):
                    inputs = whole.load(start)
                    for k, weights in enumerate(each):
                        add(own, [columns.picked(code, v, k) for v in inputs], weights)
            else:
                pairs = list(zip(totals, starts, strict=True))

                def add_channel(channel: Int) -> None:
                    weights = whole.load(staged + channel * columns.width)
                    for own, start in pairs:
                        add(own, [code.splat((start + channel).load(), lanes)] * len(own), weights)

                rest = channels - channels % _UNROLLED
                with code.loop(0, rest, _UNROLLED) as channel:
                    for i in range(_UNROLLED):
                        add_channel(channel + i)
                with code.loop(rest, channels) as channel:
                    add_channel(channel)
        return [total.value for own in totals for total in own]

    def _finish(self, panel: Panel, first: Int, sums: Pointer) -> None:
        code, columns = self.code, self.columns
        for span in Span.cases(panel.width, columns.lanes, columns.vectors):
            with code.loop(0, code.minimum(self.true_rows - first, self.rows)) as i:
                offset = self.windows.output(first + i) + panel.output
                values = Span(code, columns.lanes, columns.vectors).load(sums + i * columns.width)
                span.store(self.out + offset, self.epilogue.apply(span, values, offset))


def plan(
    tile: Tile, geometry: Geometry, channels: Channels, strides: Strides
) -> tuple[Forward, Sizes]:
    """`strides` are for the channels as `Columns.regrouped` gives them."""
    assert geometry.fits and 1 in (strides.column, strides.channel, strides.tap)
    assert geometry.phases == 1 or 1 in (strides.column, strides.channel)
    columns = Columns.of(tile, channels)
    kernel, channels = Forward(tile, columns), columns.regrouped(channels)
    rows, panels, inputs = geometry.most_rows, columns.panels(channels), channels.inputs

    # With few results, eager's library splits each sum among its lanes, and so errs less.
    is_small = (
        rows < _FEWEST_ROWS or channels.outputs < _FEWEST_CHANNELS
    ) and not columns.narrow_group
    block = BLOCK // 4 if is_small else BLOCK
    most_taps = min(block // min(inputs, _FEWEST_CHANNELS), windows.MOST_TAPS)
    block_taps = even_part(geometry.most_taps, most_taps)
    block_channels = min(inputs, block // block_taps)
    if block_channels < inputs:
        block_channels -= block_channels % _FEWEST_CHANNELS

    most_rows = min(_MOST_ROWS, windows.most_table_rows(block_taps))
    if channels.groups > 1 or columns.narrow_group:
        # With so few weights, it is the activations whose traffic counts.
        in_cache = _ROW_BYTES // (4 * (geometry.pitch + geometry.out_pitch))
        most_rows = min(most_rows, max(in_cache, 2 * _FEWEST_ROWS))
    task_rows = even_part(rows, most_rows - most_rows % kernel.rows, kernel.rows)
    row_tasks = ceil_div(rows, task_rows)

    products = task_rows * geometry.most_taps * inputs * columns.width
    shared = geometry.phases * row_tasks * panels // _WANTED_TASKS
    fewest = max(ceil_div(_FEWEST_PRODUCTS, products), 2 if columns.narrow_group else 1)
    task_panels = min(max(shared, fewest), panels)
    panel_tasks = panels // task_panels
    tasks = geometry.phases * row_tasks * panel_tasks
    threads = threads_for(products * geometry.phases * row_tasks * panels / PRODUCTS_PER_BYTE)
    cut = tasks, threads, row_tasks, panel_tasks, task_rows, task_panels, block_taps, block_channels
    return kernel, Sizes(*cut, geometry, channels, strides)
