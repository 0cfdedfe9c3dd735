"""``x @ weights`` for many rows, where arithmetic is the limit, and an epilogue after it.

A task packs a panel of weights on the stack, a block of the summed axis at a time, and passes tiles
of rows over it. The inputs are read where they lie. The summed axis is counted in words of 32 bits:
one float32, or the two bfloat16 or four int8 that a dot instruction takes at once.
"""

import enum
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
    i16,
    i32,
    i64,
    void,
    zeros,
)
from dynaxla.kernels.epilogue import FUNCTION, MOST_READS, Epilogue
from dynaxla.kernels.formats import WIDENED_INT8, Format
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tiles import Tile

WIDTH = 64
"""The columns of a panel. A last, partial one steps back, so a product must have as many."""
SHORTEST = 16
"""The same for the words of the summed axis."""
# A block's strip is at most as large as a first-level cache. A longer sum would lose accuracy.
_STRIP_BYTES, _LONGEST_BLOCK = 32 * 1024, 256
# A multiple of a tile's rows, whose sums fit any second-level cache.
_TASK_ROWS = 384
_UNROLLED = 4
_TASKS_WANTED, _FEWEST_TASK_ROWS = 16, 144
# The rows of a tile, and of the smaller one that takes those that are left.
_TILE_ROWS = 6, 2
_WORDS_IN_LINE = CACHE_LINE // 4


def strip_of(tile: Tile) -> int:
    """The columns that a tile has. A panel is stored strip by strip, so that it reads one run."""
    return tile.rows * tile.columns // _TILE_ROWS[0] * tile.lanes


class Sizes(NamedTuple):
    tasks: Any
    threads: Any
    rows: tasks.Rows
    """Padding is neither read nor written."""
    row_extent: Any
    columns: Any
    length: Any
    """In words."""
    task_rows: Any
    """At most."""
    block: Any

    def for_rows(self, rows: tasks.Rows) -> "Sizes":
        """With no task for padding, which would leave some threads without work."""
        across = self.tasks // ceil_div(self.rows.true, self.task_rows)
        down = (rows.true + self.task_rows - 1) // self.task_rows
        return self._replace(tasks=across * down, rows=rows)


class Layout(enum.Enum):
    """Of the weights."""

    LINEAR = "nk"
    """[columns, length]"""
    MATRIX = "kn"
    """[length, columns]"""
    PACKED = "packed"
    """[strips, words, columns of a strip, elements of a word], in the format of the inputs."""


@dataclass(frozen=True)
class Gemm(Kernel):
    """Narrow inputs go to a dot instruction: the weights must then be in their format too,
    or be int8 beside `WIDENED_INT8`.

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
        extra = [self.tile.dots[self.inputs.name].feature] if self.has_instruction else []
        return (*self.tile.features, *extra)

    @property
    def per_word(self) -> int:
        return 4 // self.inputs.size

    @property
    def has_instruction(self) -> bool:
        return self.per_word > 1 and self.inputs is not WIDENED_INT8

    @property
    def total(self) -> ir.Type:
        return i32 if self.inputs.name in ("i8", "i16") else f32

    @property
    def strip(self) -> int:
        return strip_of(self.tile)

    @property
    def block(self) -> int:
        """Its words, at most."""
        return min(_STRIP_BYTES // (4 * self.strip), _LONGEST_BLOCK)

    @property
    def lines(self) -> int:
        """The cache lines of a whole block of weights."""
        return self.block * self.per_word * WIDTH * self.weights.size // CACHE_LINE

    @property
    def is_offset(self) -> bool:
        return self.has_instruction and self.tile.dots[self.inputs.name].is_left_unsigned

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        _Task(self, code, task, sizes, *buffers).write()

    def split(self) -> tuple[Kernel, ir.Module]:
        own = self.epilogue.module(self.total, WIDTH, self.tile.lanes, first_buffer=3)
        return replace(self, epilogue=Epilogue()), own


class _Panel(NamedTuple):
    first: Pointer
    strip: int
    pitch: Int
    """From one strip to the next."""

    def at(self, word: Int, column: Int | int) -> Pointer:
        strips = self.pitch * (column // self.strip)
        return self.first + strips + word * self.strip + column % self.strip


class _Weights:
    """Those of one matrix of the batch, as blocks of panels."""

    def __init__(self, kernel: Gemm, sizes: Sizes, stored: Pointer, batch: Int) -> None:
        self.kernel, self.sizes, self.code = kernel, sizes, batch.code
        self.lanes, self.length = kernel.tile.lanes, sizes.length * kernel.per_word
        self.first = stored.to(kernel.weights.element) + batch * sizes.columns * self.length
        # A block lies in memory as so many stretches, so many elements apart.
        self.stretches, self.stride = {
            Layout.LINEAR: (WIDTH, self.length),
            Layout.MATRIX: (kernel.block * kernel.per_word, sizes.columns),
            Layout.PACKED: (WIDTH // kernel.strip, self.length * kernel.strip),
        }[kernel.layout]
        self.next_line = Variable(self.code, i64(0))

    def at(self, column: Int, word: Int) -> Pointer:
        k, layout = word * self.kernel.per_word, self.kernel.layout
        if layout is Layout.MATRIX:
            return self.first + k * self.stride + column
        step = 1 if layout is Layout.LINEAR else self.kernel.strip
        return self.first + column * self.length + k * step

    def panel(self, column: Int, start: Int, stop: Int) -> _Panel:
        """With the words from `start` to `stop`, which keep their numbers."""
        code, strip = self.code, self.kernel.strip
        self.next_line.value = i64(0)
        if self.kernel.layout is Layout.PACKED:
            first = (self.first + column * self.length).to(f32)
            return _Panel(first, strip, self.sizes.length * strip)
        # Transposing a short last block steps back into the margin before each strip.
        words = SHORTEST + self.kernel.block
        first = code.on_stack(f32, words * WIDTH) + (start - SHORTEST) * -strip
        panel = _Panel(first, strip, Int(code, i64(words * strip)))
        pack = self._transpose if self.kernel.layout is Layout.LINEAR else self._interleave
        pack(panel, column, start, stop)
        return panel

    def _narrow(self, at: Pointer, count: int) -> Value:
        """In the format of the inputs."""
        return self.code.sext(at.load(count), ir.VectorType(self.kernel.inputs.element, count))

    def _transpose(self, into: _Panel, column: Int, start: Int, stop: Int) -> None:
        code, lanes, kernel = self.code, self.lanes, self.kernel
        with code.loop(0, WIDTH, lanes) as offset, code.loop(start, stop, lanes) as wanted:
            word = code.minimum(wanted, stop - lanes)
            source, target = self.at(column + offset, word), into.at(word, offset)
            words = (
                kernel.weights.read(at, lanes)
                if kernel.per_word == 1
                else code.bitcast(
                    self._narrow(at, lanes * kernel.per_word), ir.VectorType(f32, lanes)
                )
                for at in (source + self.stride * i for i in range(lanes))
            )
            for i, vector in enumerate(vectors.transposed(code, words)):
                (target + i * into.strip).store(vector)

    def _interleave(self, into: _Panel, column: Int, start: Int, stop: Int) -> None:
        code, lanes, kernel = self.code, self.lanes, self.kernel

        def words(at: Pointer) -> Value:
            if kernel.per_word == 1:
                return kernel.weights.read(at, lanes)
            vector = zeros(i32, lanes)
            for i in range(kernel.per_word):
                bits = code.zext(self._narrow(at + self.stride * i, lanes), vector.type)
                vector = code.or_(vector, code.shl(bits, vector.type(32 // kernel.per_word * i)))
            return vector

        with code.loop(start, stop) as word:
            source = self.at(column, word)
            for i in range(0, WIDTH, lanes):
                into.at(word, i).store(words(source + i))

    def prefetch(self, corner: Pointer, count: Int) -> None:
        """The next `count` lines of the block at `corner`, in the order of memory."""
        code, kernel, in_line = self.code, self.kernel, CACHE_LINE // self.kernel.weights.size
        first, across = Int(code, self.next_line.value), kernel.lines // self.stretches
        with code.if_then(first < kernel.lines):
            with code.loop(first, first + count) as line:
                (corner + line // across * self.stride + line % across * in_line).prefetch()
            self.next_line.value = (first + count).value


class _Block(NamedTuple):
    start: Int
    stop: Int
    column: Int
    panel: _Panel
    initial: Pointer | None
    """What each column's sums start from, if not zero."""
    ahead: Pointer
    """The weights of the next block."""


def _ceil(a: Int, b: Int | int) -> Int:
    return (a + b - 1) // b


class _Task:
    """Its rows are counted among the true ones."""

    def __init__(self, kernel: Gemm, code: Code, task: Int, sizes: Sizes, *buffers: Pointer):
        self.kernel, self.code, self.sizes, self.lanes = kernel, code, sizes, kernel.tile.lanes
        rows, most = sizes.rows.true, _TILE_ROWS[0]
        tiles = _ceil(rows, _ceil(rows, sizes.task_rows) * most)
        cut = tasks.Cut(0, 0, rows, rows, sizes.columns, sizes.length, tiles * most, WIDTH)  # type: ignore[arg-type]
        self.part = part = tasks.Part.of(task, cut)
        # The tiles share the fetching of the next block of weights.
        steps = tiles * (WIDTH // kernel.strip) * _ceil(sizes.block, _WORDS_IN_LINE)
        self.fetched = (steps + (kernel.lines - 1)) // steps
        self.places = code.on_stack(i64, _TASK_ROWS)
        with code.loop(part.first_row, part.row_stop) as row:
            (self.places + (row - part.first_row)).store(sizes.rows.place(row).value)
        self.x = buffers[0].to(f32) + part.batch * sizes.row_extent * sizes.length
        self.weights = _Weights(kernel, sizes, buffers[1], part.batch)
        self.sums = code.on_stack(kernel.total, _TASK_ROWS * WIDTH)

    def _place(self, row: Int) -> Int:
        return Int(self.code, (self.places + (row - self.part.first_row)).load())

    def _sums_at(self, row: Int) -> Pointer:
        return self.sums + (row - self.part.first_row) * WIDTH

    def _add_products(self, total: Variable, x: Value, weights: Value) -> None:
        if self.kernel.per_word == 1:
            total.value = self.code.multiply_add(x, weights, total.value)
        elif self.kernel.inputs is WIDENED_INT8:
            pairs = (self.code.bitcast(v, ir.VectorType(i16, 2 * self.lanes)) for v in (x, weights))
            total.value = self.code.add(total.value, vectors.pair_products(self.code, *pairs))
        else:
            instruction = self.kernel.tile.dots[self.kernel.inputs.name]
            total.value = instruction.on_words(self.code, total.value, x, weights)

    def _initial_sums(self, panel: _Panel, start: Int, stop: Int) -> Pointer:
        """What cancels the 128 that was added to each input."""
        code, lanes = self.code, self.lanes
        offsets = ir.VectorType(i32, lanes)(0x80808080)
        totals = [Variable(code, zeros(i32, lanes)) for _ in range(WIDTH // lanes)]
        with code.loop(start, stop) as k:
            for j, total in enumerate(totals):
                self._add_products(total, offsets, panel.at(k, j * lanes).load(lanes))
        initial = code.on_stack(i32, WIDTH)
        initial.store_all(code.neg(total.value) for total in totals)
        return initial

    def _add_word(self, totals: list[list[Variable]], inputs: list[Pointer], at: Pointer) -> None:
        weights = [(at + j).load(self.lanes) for j in range(0, self.kernel.strip, self.lanes)]
        for own, address in zip(totals, inputs, strict=True):
            x = self.code.splat(address.load(), self.lanes)
            for total, vector in zip(own, weights, strict=True):
                self._add_products(total, x, vector)

    def _tile(self, row: Int, rows: int, block: _Block) -> None:
        code, lanes, strip, initial = self.code, self.lanes, self.kernel.strip, block.initial
        places = map(self._place, self.part.rows_from(row, rows))
        inputs = [self.x + place * self.sizes.length for place in places]
        whole_lines = block.stop - (block.stop - block.start) % _WORDS_IN_LINE
        # LLVM would reorder an unrolled sum of integers, and run out of registers.
        unrolled = 1 if self.kernel.inputs is WIDENED_INT8 else _UNROLLED
        with code.loop(0, WIDTH // strip) as number:
            offset = number * strip
            firsts = [
                (initial + offset + j).load(lanes) if initial else zeros(self.kernel.total, lanes)
                for j in range(0, strip, lanes)
            ]
            totals = [[Variable(code, first) for first in firsts] for _ in range(rows)]
            weights = block.panel.first + block.panel.pitch * number
            with code.loop(block.start, whole_lines, _WORDS_IN_LINE) as first:
                self.weights.prefetch(block.ahead, self.fetched)
                # The strips share the fetching of the next tile's inputs.
                for i in range(0, rows, WIDTH // strip):
                    (inputs[0] + (number + rows + i) * self.sizes.length + first).prefetch()
                with code.loop(first, first + _WORDS_IN_LINE, unrolled) as k:
                    line, at = [x + k for x in inputs], weights + k * strip
                    for i in range(unrolled):
                        self._add_word(totals, [x + i for x in line], at + i * strip)
            with code.loop(whole_lines, block.stop) as k:
                self._add_word(totals, [x + k for x in inputs], weights + k * strip)
            corner = self._sums_at(row) + offset
            for i, own in enumerate(totals):
                (corner + i * WIDTH).add_all(total.value for total in own)
        # Its stores then overlap the next tile's arithmetic.
        with code.if_then(block.stop.equals(self.sizes.length)):
            self._finish(row, code.minimum(row + rows, self.part.row_stop), block.column)

    def _finish(self, first: Int, stop: Int, column: Int) -> None:
        code, last = self.code, stop - 1
        is_one_run = (self._place(last) - self._place(first)).equals(last - first)
        count = code.choose(is_one_run, stop - first, 1)
        with code.loop(first, stop, count) as row:
            place = self.part.batch * self.sizes.row_extent + self._place(row), count, column
            arguments = code.arguments[0], self._sums_at(row), *place, self.sizes.columns
            code.external(FUNCTION, void, *(x.value for x in arguments))

    def _block(self, column: Int, start: Int) -> None:
        code, part, length = self.code, self.part, self.sizes.length
        stop = code.minimum(start + self.sizes.block, length)
        panel = self.weights.panel(column, start, stop)
        initial = self._initial_sums(panel, start, stop) if self.kernel.is_offset else None
        ahead = self.weights.at(column + stop // length * WIDTH, stop % length)
        block, (most, few) = _Block(start, stop, column, panel, initial, ahead), _TILE_ROWS
        whole = part.first_row + (part.row_stop - part.first_row + 1) // most * most
        with code.loop(part.first_row, whole, most) as row:
            self._tile(row, most, block)
        with code.loop(whole, part.row_stop, few) as row:
            self._tile(row, few, block)

    def write(self) -> None:
        code, sizes, part = self.code, self.sizes, self.part
        with code.loop(part.first_column, part.column_stop, WIDTH) as wanted:
            column = code.minimum(wanted, part.column_stop - WIDTH)
            self.sums.clear((part.row_stop - part.first_row) * WIDTH * 4)
            with code.loop(0, sizes.length, sizes.block) as start:
                self._block(column, start)


Plan = tuple[Gemm, Sizes]


def plan(tile: Tile, inputs: Format, weights: Format, layout: Layout, shape: tasks.Shape) -> Plan:
    kernel, (batch, rows, columns, length) = Gemm(tile, inputs, weights, layout), shape
    words, most = length // kernel.per_word, _TILE_ROWS[0]
    assert columns >= WIDTH and words >= SHORTEST and length % kernel.per_word == 0
    assert kernel.per_word == 1 or weights.name == ("i8" if inputs is WIDENED_INT8 else inputs.name)
    assert layout is not Layout.PACKED or (inputs is weights and columns % WIDTH == 0)
    panels = batch * (columns // WIDTH)
    threads = tasks.threads_for(batch * rows * columns * words / tasks.PRODUCTS_PER_BYTE)
    # Each task packs its panel again, so rows are cut finer only where tasks would be few.
    wanted = max(rows * panels // _TASKS_WANTED, _FEWEST_TASK_ROWS)
    task_rows = even_part(rows, min(wanted, _TASK_ROWS), most)
    block = even_part(words, kernel.block, _WORDS_IN_LINE)
    count, true = panels * ceil_div(rows, task_rows), tasks.Rows.first(rows)
    return kernel, Sizes(count, threads, true, rows, columns, words, task_rows, block)
