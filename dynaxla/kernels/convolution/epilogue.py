"""What is done to a sum before it is stored: a bias, a batch norm, a residual, and a clamp.

Which of the steps apply is an operand, so that layers share a kernel. Each rounds by itself.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from dynaxla.kernels.code import Code, Int, Pointer, Value, Variable, f32, zeros
from dynaxla.kernels.convolution.columns import Columns, Panel
from dynaxla.kernels.vectors import Span


class Step(NamedTuple):
    operation: str
    is_per_channel: bool
    """Otherwise its operand has the shape of the result."""


STEPS = (
    Step("add", True),
    Step("subtract", True),
    Step("multiply", True),
    Step("add", True),
    Step("add", False),
)
"""In this order, and then the clamp."""
BUFFER_COUNT = 1 + len(STEPS)
"""The `recipe`, and an operand for each step, which is not read unless the step applies."""
_INSTRUCTIONS = {"add": Code.fadd, "subtract": Code.fsub, "multiply": Code.fmul}
# These change no number, and cost less than a branch.
_NEUTRAL = {"add": -0.0, "subtract": 0.0, "multiply": 1.0}


def recipe(
    applied: Sequence[int] = (), low: float = -math.inf, high: float = math.inf
) -> list[float]:
    return [low, high, *(float(position in applied) for position in range(len(STEPS)))]


class Epilogue:
    def __init__(self, code: Code, columns: Columns, buffers: Sequence[Pointer]) -> None:
        numbers, *operands = (buffer.to(f32) for buffer in buffers)
        self._low, self._high, *flags = ((numbers + i).load() for i in range(2 + len(STEPS)))
        self._code, self._columns = code, columns
        self._steps = [
            (step, code.fcmp_ordered(">", flag, f32(0)), operand, code.on_stack(f32, columns.width))
            for step, flag, operand in zip(STEPS, flags, operands, strict=True)
        ]

    def stage(self, panel: Panel) -> None:
        """Copy a panel's part of each operand that has a number for each channel."""
        code, lanes, count = self._code, self._columns.lanes, self._columns.vectors
        for step, applies, operand, staged in self._steps:
            if step.is_per_channel:
                staged.store_all([zeros(f32, lanes).type(_NEUTRAL[step.operation])] * count)
                with code.if_then(applies):
                    staged.store_all(
                        Span(code, lanes, count, panel.width).load(operand + panel.output)
                    )

    def prefetch(self, offset: Int) -> None:
        for step, applies, operand, _ in self._steps:
            if not step.is_per_channel:
                with self._code.if_then(applies):
                    (operand + offset).prefetch(self._columns.width)

    def apply(self, span: Span, sums: list[Value], offset: Int) -> list[Value]:
        """`offset` is that of the sums in the result."""
        code, values = self._code, [Variable(self._code, x) for x in sums]
        whole = Span(code, self._columns.lanes, self._columns.vectors)
        for step, applies, operand, staged in self._steps:
            with contextlib.nullcontext() if step.is_per_channel else code.if_then(applies):
                others = whole.load(staged) if step.is_per_channel else span.load(operand + offset)
                for x, other in zip(values, others, strict=True):
                    x.value = _INSTRUCTIONS[step.operation](code, x.value, other)
        results = [x.value for x in values]
        for beyond, bound in (("<", self._low), (">", self._high)):
            limit = code.splat(bound, sums[0].type.count)
            # NaN is beyond neither bound, and stays.
            results = [code.select(code.fcmp_ordered(beyond, x, limit), limit, x) for x in results]
        return results
