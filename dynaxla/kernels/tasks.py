"""How many threads a kernel is worth, and how a product is cut into tasks."""

import math
from typing import Any, NamedTuple

from dynaxla.kernels.code import CACHE_LINE, Int, Pointer, ceil_div, even_part

# A task's rows of inputs stay in a second-level cache while the weights pass by.
_INPUT_BYTES = 256 * 1024
# Costs are counted in bytes read from memory. Waking a thread takes about as long as a task does.
_TASK_COST = 64 * 1024
PRODUCTS_PER_BYTE = 4
AHEAD_BYTES = 4096
"""Weights are prefetched at least this far ahead of their use."""


class Shape(NamedTuple):
    """Of ``[batch, rows, length] @ [batch, length, columns]``. None is zero."""

    batch: int
    rows: int
    columns: int
    length: int


class Cut(NamedTuple):
    """The sizes that every product's kernel takes."""

    tasks: int
    threads: int
    rows: int
    row_extent: int
    columns: int
    length: int
    task_rows: int
    task_columns: int


class Rows(NamedTuple):
    """The true rows of a padded buffer. They lie in runs, as those of [batch * length, ...] do."""

    true: Any
    run: Any
    pitch: Any
    """From the start of one run to that of the next."""

    @staticmethod
    def first(count: int) -> "Rows":
        return Rows(count, max(count, 1), max(count, 1))

    def place(self, row: Int) -> Int:
        return row // self.run * self.pitch + row % self.run


def threads_for(cost: float) -> int:
    """The caller wakes them one by one, so with more it would lose more time than it saves."""
    return max(round(math.sqrt(cost / _TASK_COST)), 1)


def cut(
    shape: Shape,
    tile_rows: int,
    tile_columns: int,
    row_bytes: int,
    weight_bytes: int,
    fewest_columns: int = 1,
) -> Cut:
    batch, rows, columns, length = shape
    task_rows = even_part(rows, max(_INPUT_BYTES // row_bytes, 8 * tile_rows), tile_rows)
    column_cost = length * max(weight_bytes, task_rows / PRODUCTS_PER_BYTE)
    # Two threads should not write to one cache line.
    unit = math.lcm(tile_columns, CACHE_LINE // 4)
    wanted = max(math.ceil(_TASK_COST / column_cost), fewest_columns)
    task_columns = min(ceil_div(wanted, unit) * unit, columns)
    tasks = batch * ceil_div(rows, task_rows) * (columns // task_columns)
    threads = threads_for(tasks * task_columns * column_cost)
    return Cut(tasks, threads, rows, rows, columns, length, task_rows, task_columns)


class Part(NamedTuple):
    """The results that one task computes."""

    batch: Int
    first_row: Int
    row_stop: Int
    first_column: Int
    column_stop: Int

    @staticmethod
    def of(task: Int, sizes: Any) -> "Part":
        code = task.code
        across = sizes.columns // sizes.task_columns
        down = (sizes.row_extent + sizes.task_rows - 1) // sizes.task_rows
        batch, row = task // across // down, task // across % down * sizes.task_rows
        end = code.minimum(row + sizes.task_rows, sizes.row_extent)
        row_stop = code.minimum(end, code.maximum(sizes.rows, row))
        column = task % across * sizes.task_columns
        # The last task takes the remainder too, so that a tile that steps back stays in its task.
        is_last = (task % across).equals(across - 1)
        stop = code.choose(is_last, sizes.columns, column + sizes.task_columns)
        return Part(batch, row, row_stop, column, stop)

    @staticmethod
    def begin(task: Int, sizes: Any, out: Pointer) -> "Part":
        """Also fills the task's rows of padding with zeros, so that they show no old memory."""
        code, part = task.code, Part.of(task, sizes)
        batch, row, row_stop, column, stop = part
        with code.loop(row_stop, code.minimum(row + sizes.task_rows, sizes.row_extent)) as padded:
            corner = (batch * sizes.row_extent + padded) * sizes.columns + column
            (out + corner * 4).clear((stop - column) * 4)
        # Rows that are all padding need no weights.
        return part._replace(column_stop=code.choose(row < row_stop, stop, column))

    def rows_from(self, row: Int, count: int) -> list[Int]:
        """A last, partial tile reads its last row again."""
        return [row.code.minimum(row + i, self.row_stop - 1) for i in range(count)]
