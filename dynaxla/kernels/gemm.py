"""``x @ weights`` for many rows, where arithmetic is the limit, and an epilogue after it.

A task packs a panel of weights on the stack, a block of the summed axis at a time, and passes tiles
of rows over it. The inputs are read where they lie. The summed axis is counted in words of 32 bits:
one float32, or the two bfloat16 or four int8 that a dot instruction takes at once.
"""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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
    i64,
    void,
    zeros,
)
from dynaxla.kernels.epilogue import FUNCTION, MOST_READS, Epilogue
from dynaxla.kernels.formats import Format
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tiles import Tile

WIDTH = 64
"""The columns of a panel. A last, partial one steps back, so a product must have as many."""
SHORTEST = 16
"""The same for the words of the summed axis."""
# A panel is as large as a first-level cache, and a task's sums fit any second-level one.
_BLOCK, _TASK_ROWS = 128, 384
_TASKS_WANTED, _FEWEST_TASK_ROWS = 16, 144
# The rows of a tile, and of the smaller one that takes those that are left.
_TILE_ROWS = 6, 2
_WORDS_IN_LINE = CACHE_LINE // 4


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    rows: Any
    """Those after them are padding, which is not read, and whose sums are zero."""
    row_extent: Any
    columns: Any
    length: Any
    """In words."""
    task_rows: Any
    task_columns: Any
    block: Any
    fetched: Any
    """The lines of the next block of weights to prefetch, for each line of inputs."""


class Layout(enum.Enum):
    """Of the weights."""

    LINEAR = "nk"
    """[columns, length]"""
    MATRIX = "kn"
    """[length, columns]"""
    PACKED = "packed"
    """[panels, words, WIDTH, elements of a word], in the format of the inputs."""


@dataclass(frozen=True)
class Gemm(Kernel):
    """Narrow inputs go to a dot instruction: the weights must then be in their format too.

    An instruction that takes unsigned inputs gets them with 128 added.
    """

    tile: Tile
    inputs: Format
    weights: Format
    layout: Layout
    epilogue: Epilogue = field(default_factory=Epilogue)

    sizes_type = Sizes
    buffer_count = 3 + MOST_READS
    """At most: the epilogue's operands follow the weights."""

    @property
    def name(self) -> str:
        return (
            f"gemm_{self.inputs.name}_{self.weights.name}_{self.layout.value}{self.epilogue.name}"
        )

    @property
    def features(self) -> tuple[str, ...]:
        extra = [self.tile.dots[self.inputs.name].feature] if self.per_word > 1 else []
        return (*self.tile.features, *extra)

    @property
    def per_word(self) -> int:
        return 4 // self.inputs.size

    @property
    def total(self) -> ir.Type:
        return i32 if self.inputs.name == "i8" else f32

    @property
    def lines(self) -> int:
        """The cache lines of a whole block of weights."""
        return _BLOCK * self.per_word * WIDTH * self.weights.size // CACHE_LINE

    @property
    def is_offset(self) -> bool:
        return self.per_word > 1 and self.tile.dots[self.inputs.name].is_left_unsigned

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        _Task(self, code, task, sizes, *buffers).write()

    def split(self) -> tuple[Kernel, ir.Module]:
        own = self.epilogue.module(self.total, WIDTH, self.tile.lanes, first_buffer=3)
        return replace(self, epilogue=Epilogue()), own


class _Weights:
    """Those of one matrix of the batch, as blocks of panels."""

    def __init__(self, kernel: Gemm, sizes: Sizes, stored: Pointer, batch: Int) -> None:
        self.kernel, self.sizes, self.code = kernel, sizes, batch.code
        self.lanes, self.length = kernel.tile.lanes, sizes.length * kernel.per_word
        self.first = stored.to(kernel.weights.element) + batch * sizes.columns * self.length
        self.stride = self.length if kernel.layout is Layout.LINEAR else sizes.columns
        self.next_line = Variable(self.code, i64(0))

    def at(self, column: Int, word: Int) -> Pointer:
        k = word * self.kernel.per_word
        if self.kernel.layout is Layout.MATRIX:
            return self.first + k * self.stride + column
        return (
            self.first
            + column * self.length
            + k * (1 if self.kernel.layout is Layout.LINEAR else WIDTH)
        )

    def panel(self, column: Int, start: Int, stop: Int) -> Pointer:
        """[words, WIDTH], for the words from `start`."""
        self.next_line.value = i64(0)
        if self.kernel.layout is Layout.PACKED:
            return self.at(column, start).to(f32)
        # Transposing a short last block steps back into the margin before the panel.
        panel = self.code.on_stack(f32, (SHORTEST + _BLOCK) * WIDTH) + SHORTEST * WIDTH
        pack = self._transpose if self.kernel.layout is Layout.LINEAR else self._interleave
        pack(panel + start * -WIDTH, column, start, stop)
        return panel

    def _transpose(self, into: Pointer, column: Int, start: Int, stop: Int) -> None:
        code, lanes, kernel = self.code, self.lanes, self.kernel
        with code.loop(0, WIDTH, lanes) as offset, code.loop(start, stop, lanes) as wanted:
            word = code.minimum(wanted, stop - lanes)
            source, target = self.at(column + offset, word), into + word * WIDTH + offset
            words = (
                kernel.weights.read(at, lanes) if kernel.per_word == 1 else at.to(f32).load(lanes)
                for at in (source + self.stride * i for i in range(lanes))
            )
            for i, vector in enumerate(vectors.transposed(code, words)):
                (target + i * WIDTH).store(vector)

    def _interleave(self, into: Pointer, column: Int, start: Int, stop: Int) -> None:
        code, lanes, kernel = self.code, self.lanes, self.kernel

        def words(at: Pointer) -> Value:
            if kernel.per_word == 1:
                return kernel.weights.read(at, lanes)
            vector = zeros(i32, lanes)
            for i in range(kernel.per_word):
                bits = code.zext((at + self.stride * i).load(lanes), vector.type)
                vector = code.or_(vector, code.shl(bits, vector.type(32 // kernel.per_word * i)))
            return vector

        with code.loop(start, stop) as word:
            source = self.at(column, word)
            (into + word * WIDTH).store_all(words(source + i) for i in range(0, WIDTH, lanes))

    def prefetch(self, corner: Pointer) -> None:
        """The next few lines of the block at `corner`, in the order of memory."""
        code, kernel, in_line = self.code, self.kernel, CACHE_LINE // self.kernel.weights.size
        stretches = {
            Layout.LINEAR: WIDTH,
            Layout.MATRIX: _BLOCK * kernel.per_word,
            Layout.PACKED: 1,
        }
        first, across = Int(code, self.next_line.value), kernel.lines // stretches[kernel.layout]
        stop = code.minimum(first + self.sizes.fetched, kernel.lines)
        with code.loop(first, stop) as line:
            (corner + line // across * self.stride + line % across * in_line).prefetch()
        self.next_line.value = stop.value


class _Block(NamedTuple):
    start: Int
    stop: Int
    column: Int
    panel: Pointer
    initial: Pointer | None
    """What each column's sums start from, if not zero."""
    ahead: Pointer
    """The weights of the next block."""


class _Task:
    def __init__(self, kernel: Gemm, code: Code, task: Int, sizes: Sizes, *buffers: Pointer):
        self.kernel, self.code, self.sizes, self.lanes = kernel, code, sizes, kernel.tile.lanes
        self.part = part = tasks.Part.of(task, sizes)
        self.x = buffers[0].to(f32) + part.batch * sizes.row_extent * sizes.length
        self.weights = _Weights(kernel, sizes, buffers[1], part.batch)
        self.sums = code.on_stack(kernel.total, _TASK_ROWS * WIDTH)

    def _sums_at(self, row: Int) -> Pointer:
        return self.sums + (row - self.part.first_row) * WIDTH

    def _add_products(self, total: Variable, x: Value, weights: Value) -> None:
        if self.kernel.per_word == 1:
            total.value = self.code.multiply_add(x, weights, total.value)
        else:
            instruction = self.kernel.tile.dots[self.kernel.inputs.name]
            total.value = instruction.on_words(self.code, total.value, x, weights)

    def _initial_sums(self, panel: Pointer, count: Int) -> Pointer:
        """What cancels the 128 that was added to each input."""
        code, lanes = self.code, self.lanes
        offsets = ir.VectorType(i32, lanes)(0x80808080)
        totals = [Variable(code, zeros(i32, lanes)) for _ in range(WIDTH // lanes)]
        with code.loop(0, count) as k:
            for j, total in enumerate(totals):
                self._add_products(total, offsets, (panel + k * WIDTH + j * lanes).load(lanes))
        initial = code.on_stack(i32, WIDTH)
        initial.store_all(code.neg(total.value) for total in totals)
        return initial

    @contextlib.contextmanager
    def _each_word(self, row: Int, rows: int, block: _Block) -> Iterator[tuple[Int, list[Pointer]]]:
        """Its position in the panel, and the rows' inputs. It prefetches the next tile's."""
        code, length = self.code, self.sizes.length
        inputs = [self.x + index * length for index in self.part.rows_from(row, rows)]
        with code.loop(block.start, block.stop, _WORDS_IN_LINE) as first:
            self.weights.prefetch(block.ahead)
            for at in inputs:
                (at + length * rows + first).prefetch(level=1)
            with code.loop(first, code.minimum(first + _WORDS_IN_LINE, block.stop)) as k:
                yield k - block.start, [at + k for at in inputs]

    def _tile(self, row: Int, rows: int, block: _Block) -> None:
        code, lanes, tile, initial = self.code, self.lanes, self.kernel.tile, block.initial
        width = tile.rows * tile.columns // _TILE_ROWS[0] * lanes
        with code.loop(0, WIDTH, width) as offset:
            firsts = [
                (initial + offset + j).load(lanes) if initial else zeros(self.kernel.total, lanes)
                for j in range(0, width, lanes)
            ]
            totals = [[Variable(code, first) for first in firsts] for _ in range(rows)]
            with self._each_word(row, rows, block) as (k, inputs):
                at = block.panel + k * WIDTH + offset
                weights = [(at + j).load(lanes) for j in range(0, width, lanes)]
                for own, address in zip(totals, inputs, strict=True):
                    x = code.splat(address.load(), lanes)
                    for total, vector in zip(own, weights, strict=True):
                        self._add_products(total, x, vector)
            corner = self._sums_at(row) + offset
            for i, own in enumerate(totals):
                (corner + i * WIDTH).add_all(total.value for total in own)
        # Its stores then overlap the next tile's arithmetic.
        with code.if_then(block.stop.equals(self.sizes.length)):
            self._finish(row, code.minimum(row + rows, self.part.row_stop), block.column)

    def _finish(self, first: Int, stop: Int, column: Int) -> None:
        place = self.part.batch * self.sizes.row_extent + first, stop - first, column
        arguments = self.code.arguments[0], self._sums_at(first), *place, self.sizes.columns
        self.code.external(FUNCTION, void, *(x.value for x in arguments))

    def _block(self, column: Int, start: Int) -> None:
        code, part, length = self.code, self.part, self.sizes.length
        stop = code.minimum(start + self.sizes.block, length)
        panel = self.weights.panel(column, start, stop)
        initial = self._initial_sums(panel, stop - start) if self.kernel.is_offset else None
        ahead = self.weights.at(column + stop // length * WIDTH, stop % length)
        block, (most, few) = _Block(start, stop, column, panel, initial, ahead), _TILE_ROWS
        whole = part.first_row + (part.row_stop - part.first_row + 1) // most * most
        with code.loop(part.first_row, whole, most) as row:
            self._tile(row, most, block)
        with code.loop(whole, part.row_stop, few) as row:
            self._tile(row, few, block)

    def write(self) -> None:
        code, sizes, part = self.code, self.sizes, self.part
        end = code.minimum(part.first_row + sizes.task_rows, sizes.row_extent)
        # Rows that are all padding need no weights.
        length = code.choose(part.first_row < part.row_stop, sizes.length, 0)
        with code.loop(part.first_column, part.column_stop, WIDTH) as wanted:
            column = code.minimum(wanted, part.column_stop - WIDTH)
            self.sums.clear(sizes.task_rows * WIDTH * 4)
            with code.loop(0, length, sizes.block) as start:
                self._block(column, start)
            # Padding gets its epilogue too, which may be what masks it.
            self._sums_at(part.row_stop).clear((end - part.row_stop) * WIDTH * 4)
            self._finish(part.row_stop, end, column)


Plan = tuple[Gemm, Sizes]


def plan(tile: Tile, inputs: Format, weights: Format, layout: Layout, shape: tasks.Shape) -> Plan:
    kernel, (batch, rows, columns, length) = Gemm(tile, inputs, weights, layout), shape
    words, most = length // kernel.per_word, _TILE_ROWS[0]
    assert columns >= WIDTH and words >= SHORTEST and length % kernel.per_word == 0
    assert kernel.per_word == 1 or inputs is weights
    assert layout is not Layout.PACKED or (inputs is weights and columns % WIDTH == 0)
    panels = batch * (columns // WIDTH)
    threads = tasks.threads_for(batch * rows * columns * words / tasks.PRODUCTS_PER_BYTE)
    # Each task packs its panel again, so rows are cut finer only where tasks would be few.
    wanted = max(rows * panels // _TASKS_WANTED, _FEWEST_TASK_ROWS)
    task_rows = even_part(rows, min(wanted, _TASK_ROWS), most)
    block = even_part(words, _BLOCK, _WORDS_IN_LINE)
    fetched = ceil_div(kernel.lines, task_rows // most * block // _WORDS_IN_LINE)
    cut = tasks.Cut(
        panels * ceil_div(rows, task_rows), threads, rows, rows, columns, words, task_rows, WIDTH
    )
    return kernel, Sizes(*cut, block, fetched)
