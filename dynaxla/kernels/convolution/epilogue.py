"""What is done to a sum before it is stored: a bias, a batch norm, a residual, and a clamp.

Which of the steps apply is an operand, so that layers share a kernel. Each rounds by itself.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dynaxla.kernels.code import Code, Int, Pointer, Value, Variable, f32
from dynaxla.kernels.convolution.columns import Span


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


def recipe(
    applied: Sequence[int] = (), low: float = -math.inf, high: float = math.inf
) -> list[float]:
    return [low, high, *(float(position in applied) for position in range(len(STEPS)))]


class Epilogue:
    def __init__(self, code: Code, buffers: Sequence[Pointer]) -> None:
        numbers, *self._operands = (buffer.to(f32) for buffer in buffers)
        self._low, self._high, *flags = ((numbers + i).load() for i in range(2 + len(STEPS)))
        self._code, self._applies = code, [code.fcmp_ordered(">", flag, f32(0)) for flag in flags]

    def apply(self, span: Span, sums: list[Value], column: Int, offset: Int) -> list[Value]:
        """`offset` is that of the sums in the result."""
        code, values = self._code, [Variable(self._code, x) for x in sums]
        for step, applies, operand in zip(STEPS, self._applies, self._operands, strict=True):
            with code.if_then(applies):
                others = span.load(operand + (column if step.is_per_channel else offset))
                for x, other in zip(values, others, strict=True):
                    x.value = _INSTRUCTIONS[step.operation](code, x.value, other)
        results = [x.value for x in values]
        for beyond, bound in (("<", self._low), (">", self._high)):
            limit = code.splat(bound, sums[0].type.count)
            # NaN is beyond neither bound, and stays.
            results = [code.select(code.fcmp_ordered(beyond, x, limit), limit, x) for x in results]
        return results
