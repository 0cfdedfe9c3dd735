"""Arithmetic written so that XLA's rewrites cannot change its result."""

import math
from collections.abc import Callable, Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir import sizes

_REWRITTEN = ("add", "subtract", "multiply", "divide", "exponential", "power", "sqrt", "rsqrt")


def opaque(x: Value) -> Value:
    """`x`, hidden from the algebra that XLA would do with the op that made it.

    XLA takes ``(x + c) - c``, ``log(exp(x))`` and ``sqrt(x * x)`` for `x` or its magnitude, which
    undoes both rounding and overflow. Rounding to a type's own precision stops that, and unlike a
    barrier it leaves no trace in the fused loop.
    """
    return hlo.fence(x, _REWRITTEN)


def true_divide(a: Value, b: Value) -> Value:
    """A correctly rounded quotient.

    XLA divides by a constant or a broadcast through its reciprocal, after which ``41 / 41`` can
    fall short of 1. A divisor that seems to vary from element to element prevents that.
    """
    if not a.dtype.is_float:
        return a / b
    return a / hlo.where(hlo.is_nan(a), a, b)


def below_maximum(x: Value, maximum: Value) -> Value:
    """``x - maximum``, and exactly zero at the maximum.

    Where `x` is a product, a fused multiply-add would leave the product's rounding error there.
    For a row of ``finfo.min`` that error is large enough to turn a softmax into NaN.
    """
    return hlo.where(hlo.eq(x, maximum), maximum - maximum, x - maximum)


def mean(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    total = hlo.reduce_sum(x, axes, keepdim)
    return true_divide(total, hlo.as_value(sizes.numel(x.shape[a] for a in axes), x.dtype))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + hlo.exp(-x))


def softplus(x: Value) -> Value:
    return hlo.maximum(x, 0) + hlo.log1p(hlo.exp(-hlo.absolute(x)))


def log_add_exp(a: Value, b: Value, base: float = math.e) -> Value:
    gap = hlo.where(hlo.eq(a, b), 0, -hlo.absolute(a - b))
    return hlo.maximum(a, b) + hlo.log1p(hlo.exp(gap * math.log(base))) * (1 / math.log(base))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = hlo.as_value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute a function of real floats in float64, and round only its result."""

    def rounded(*operands: Value) -> Value:
        result = function(*(hlo.convert(x, hlo.f64) for x in operands))
        return hlo.convert(result, operands[0].dtype)

    return rounded


def anywhere(condition: Value) -> Value:
    return hlo.reduce_max(condition, range(condition.ndim))


def bits_of(x: Value) -> Value:
    """A float's representation, as a signed integer."""
    return hlo.bitcast(x, {16: hlo.i16, 32: hlo.i32, 64: hlo.i64}[x.dtype.bits])
