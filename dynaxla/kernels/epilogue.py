"""Elementwise ops that a product applies to its sums while they are still in the cache.

They are StableHLO's own ops, each rounded by itself, so a bias, an activation, a residual or a
scale needs no entry here. Registers hold every float as float32.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from dynaxla.kernels import functions
from dynaxla.kernels.code import Code, Int, Pointer, Value, address, f32, i32, i64, like, void
from dynaxla.kernels.formats import FORMATS

MOST_READS = 24
FUNCTION = "finish"
"""Takes a product's buffers; sums for some rows of a panel; and where those lie in the result."""


def _extreme(beyond: str) -> Callable[[Code, Value, Value], Value]:
    """NaN in either operand gives NaN."""

    def extreme(code: Code, a: Value, b: Value) -> Value:
        is_first = code.or_(code.fcmp_ordered(beyond, a, b), code.fcmp_unordered("!=", a, a))
        return code.select(is_first, a, b)

    return extreme


def _comparison(operator: str) -> Callable[[Code, Value, Value], Value]:
    compare = Code.fcmp_unordered if operator == "!=" else Code.fcmp_ordered
    return lambda code, a, b: compare(code, operator, a, b)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": Code.fadd,
    "subtract": Code.fsub,
    "multiply": Code.fmul,
    "divide": Code.fdiv,
    "negate": Code.fneg,
    "abs": functions.absolute,
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "exponential": functions.exp,
    "tanh": functions.tanh,
    "chlo.erf": functions.erf,
    "select": Code.select,
    "convert": lambda code, x: code.sitofp(x, like(x, f32)) if x.type.element == i32 else x,
    "EQ": _comparison("=="),
    "NE": _comparison("!="),
    "LT": _comparison("<"),
    "LE": _comparison("<="),
    "GT": _comparison(">"),
    "GE": _comparison(">="),
}
"""By the name of the op, or the direction of a comparison."""


class Read(NamedTuple):
    """Of the next operand: a number, or one for each row, for each column, or for each result."""

    dtype: str
    has_rows: bool
    has_columns: bool


class Step(NamedTuple):
    dtype: str
    operation: str
    arguments: tuple[int, ...]
    """Zero stands for the sums, and `n` for the value of the nth step."""


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Read | Step, ...] = ()
    """The value of the last is stored."""

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self.steps).encode()).hexdigest()
        return f"_then_{digest[:16]}" if self.steps else ""

    @property
    def reads(self) -> list[Read]:
        return [step for step in self.steps if isinstance(step, Read)]

    def module(self, total: ir.Type, width: int, lanes: int, first_buffer: int) -> ir.Module:
        """Defines `FUNCTION`, for sums of the type `total` in rows of `width`."""
        code = Code(ir.Module(), FUNCTION, void, address, address, i64, i64, i64, i64)
        table, sums, first_row, rows, column, columns = code.arguments
        table = table.to(address) + first_buffer
        buffers = [Pointer(code, (table + i).load()) for i in range(len(self.reads) + 1)]
        # Two vectors at a time hide some of each other's latency.
        with code.loop(0, rows) as row, code.loop(0, width, 2 * lanes) as offset:
            values = (sums.to(total) + row * width + offset).load(2 * lanes)
            self._store(values, buffers, first_row + row, column + offset, columns)
        code.ret_void()
        return code.module

    def _store(
        self, sums: Value, buffers: Sequence[Pointer], row: Int, column: Int, columns: Int
    ) -> None:
        """`buffers` are its operands, and the result. `row` counts on through a batch."""
        code, lanes, values, operands = row.code, sums.type.count, [sums], iter(buffers)
        for step in self.steps:
            if isinstance(step, Step):
                value = OPERATIONS[step.operation](code, *(values[i] for i in step.arguments))
                if step.dtype in FORMATS:
                    rounded = FORMATS[step.dtype].narrow(code, value)
                    value = FORMATS[step.dtype].widen(code, rounded)
            else:
                stored = FORMATS[step.dtype]
                at = next(operands).to(stored.element)
                if step.has_columns:
                    value = stored.read(at + row * columns * int(step.has_rows) + column, lanes)
                else:
                    value = stored.widen(
                        code, code.splat((at + row * int(step.has_rows)).load(), lanes)
                    )
            values.append(value)
        result = rounded if self.steps else sums
        (next(operands).to(result.type.element) + row * columns + column).store(result)
