"""What the kernels of attention share.

Operands are [batch, heads, positions, width] with any strides but the last, and results are dense
[batch, positions, heads, width]. A task sees the queries of one `Head` as rows: each position has
a row for each of the `group` heads that are served together.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynaxla.kernels import vectors
from dynaxla.kernels.code import Code, Int, Pointer, Value, Variable, f32, i8, zeros
from dynaxla.kernels.formats import FORMATS, Format
from dynaxla.kernels.library import Kernel
from dynaxla.kernels.tiles import Tile

WIDEST = 256
"""A task keeps a few blocks of rows of this width on its stack."""
EAGER_KEYS = 512
"""Under `is_causal`, eager reads every block of this many keys of which a query sees any."""


class Strides(NamedTuple):
    batch: Any = 0
    head: Any = 0
    position: Any = 0


class Sizes(NamedTuple):
    """The true sizes are `batch`, `queries` and `keys`. Results are zero in the padding."""

    tasks: Any = 0
    threads: Any = 1
    batch: Any = 0
    heads: Any = 0
    """Of the queries."""
    group: Any = 1
    heads_per_key: Any = 1
    queries: Any = 0
    query_extent: Any = 0
    keys: Any = 0
    key_extent: Any = 0
    is_causal: Any = 0
    query: Strides = Strides()
    key: Strides = Strides()
    value: Strides = Strides()
    mask: Strides = Strides()
    """It is float32, is added to the scores, and can be read to the end of a whole vector."""
    grad: Strides = Strides()
    new_key: Any = -1
    new_value: Any = -1
    """A position that is read from another operand, as one that a step writes to its cache."""


class Operands(NamedTuple):
    """Those that every kernel starts with. One that a call lacks is a dummy."""

    scale: Any
    query: Any
    key: Any
    value: Any
    mask: Any
    new_key: Any
    new_value: Any
    """Dense [batch, key heads, width]."""


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    tile: Tile
    format: Format
    width: int
    """A multiple of the lanes."""
    has_mask: bool

    sizes_type = Sizes

    @property
    def row_bytes(self) -> int:
        return self.width * self.format.size

    @property
    def variant(self) -> str:
        return f"{self.format.name}_d{self.width}{'_masked' * self.has_mask}"


@dataclass
class Cache:
    """The keys or the values of one head."""

    first: Pointer
    stride: Int
    new: Pointer
    new_position: Int

    def row(self, position: Int) -> Pointer:
        code, usual = position.code, self.first + position * self.stride
        chosen = code.select(position.equals(self.new_position), self.new.value, usual.value)
        return Pointer(code, chosen, usual.element)

    def prefetch(self, position: Int, size: int) -> None:
        (self.first + position * self.stride).to(i8).prefetch(size)


class Head:
    def __init__(self, kernel: AttentionKernel, sizes: Sizes, index: Int, given: Operands) -> None:
        self.kernel, self.sizes, self.code = kernel, sizes, index.code
        self.batch = index * sizes.group // sizes.heads
        self.first = index * sizes.group % sizes.heads
        queries = self.code.minimum(sizes.queries, sizes.query_extent)
        self.rows = self.code.choose(self.batch < sizes.batch, queries * sizes.group, 0)
        self.row_extent = sizes.query_extent * sizes.group
        self.scale = self.code.splat(given.scale.to(f32).load(), kernel.tile.lanes)
        self.query, self.mask = given.query.to(kernel.format.element), given.mask.to(f32)
        self.keys = self._cache(given.key, sizes.key, given.new_key, sizes.new_key)
        self.values = self._cache(given.value, sizes.value, given.new_value, sizes.new_value)

    def _cache(self, base: Pointer, strides: Strides, new: Pointer, position: Int) -> Cache:
        element, shared = self.kernel.format.element, self.sizes.heads_per_key
        first = base.to(element) + self.batch * strides.batch + self.first // shared * strides.head
        index = (self.batch * self.sizes.heads + self.first) // shared
        return Cache(first, strides.position, new.to(element) + index * self.kernel.width, position)

    def position(self, row: Int) -> Int:
        return row // self.sizes.group

    def offset(self, strides: Strides, row: Int) -> Int:
        head = self.first + row % self.sizes.group
        return (
            self.batch * strides.batch + head * strides.head + self.position(row) * strides.position
        )

    def result_index(self, row: Int) -> Int:
        """In [batch, queries, heads]."""
        heads = self.sizes.heads
        return self.offset(Strides(self.sizes.query_extent * heads, 1, heads), row)

    def keys_seen(self, row: Int, block: int = 1) -> Int:
        """Up to the end of a `block` of keys."""
        keys = self.code.minimum(self.sizes.keys, self.sizes.key_extent)
        causal = self.code.minimum(keys, (self.position(row) // block + 1) * block)
        return self.code.choose(self.sizes.is_causal > 0, causal, keys)

    def are_moderate(
        self, row: Callable[[Int], list[Value]], start: Int | int, stop: Int | int
    ) -> Value:
        """Whether those rows are finite, and so small that their products with such rows are."""
        code, nothing = self.code, zeros(f32, self.kernel.tile.lanes)
        total = Variable(code, nothing)
        with code.loop(start, stop) as index:
            squares = nothing
            for x in row(index):
                squares = code.multiply_add(x, x, squares)
            total.value = code.fadd(total.value, squares)
        return code.not_(
            vectors.any_lane(code, code.fcmp_unordered(">", total.value, nothing.type(1e30)))
        )

    def read(self, row: Pointer, format_: Format | None = None) -> list[Value]:
        """A row's vectors, as float32."""
        format_, lanes = format_ or self.kernel.format, self.kernel.tile.lanes
        row = row.to(format_.element)
        return [format_.read(row + i, lanes) for i in range(0, self.kernel.width, lanes)]

    def read_wide(self, row: Pointer) -> list[Value]:
        return self.read(row, FORMATS["f32"])

    def clear_padding(self, first: Int | int, stop: Int, *results: tuple[Pointer, int]) -> None:
        """Of those rows. Each result comes with the floats that it has for a row."""
        with self.code.loop(self.code.maximum(self.rows, first), stop) as row:
            for result, width in results:
                (result.to(f32) + self.result_index(row) * width).clear(width * 4)


def is_shown(code: Code, mask: Value) -> Value:
    return code.fcmp_unordered("!=", mask, mask.type(-math.inf))


def reference(code: Code, peak: Value) -> Value:
    """What to subtract from the scores, of which `peak` is the highest so far."""
    return code.select(is_shown(code, peak), peak, peak.type(0.0))


def weight(code: Code, score: Value, base: Value) -> Value:
    return vectors.exp(code, code.fsub(score, base))


def divisor(code: Code, total: Value) -> Value:
    """A row that is masked throughout gives zeros."""
    is_blind = code.fcmp_ordered("==", total, total.type(0.0))
    return code.select(is_blind, total.type(1.0), total)
