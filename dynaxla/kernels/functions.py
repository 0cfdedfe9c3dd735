"""Functions of float32 vectors over their whole range, to about two units in the last place."""

import math
from collections.abc import Callable

import numpy as np

from dynaxla.kernels import vectors
from dynaxla.kernels.code import Code, Value

# Beyond twice this, taking it off an exponent is exact, and leaves one that `vectors.exp` takes.
_SHIFT = 32.0


def absolute(code: Code, x: Value) -> Value:
    return code.external(f"llvm.fabs.v{x.type.count}f32", x.type, x)


def _with_sign_of(code: Code, x: Value, size: Value) -> Value:
    return code.external(f"llvm.copysign.v{x.type.count}f32", x.type, size, x)


def _at_most(code: Code, x: Value, limit: float) -> Value:
    """It keeps NaN."""
    return code.select(code.fcmp_ordered(">", x, x.type(limit)), x.type(limit), x)


def _fitted(
    code: Code, x: Value, exact: Callable[[float], float], span: tuple[float, float], degree: int
) -> Value:
    """A polynomial in `x` that is close to `exact` within `span`."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), degree, span)
    *lower, total = map(x.type, series.convert(kind=np.polynomial.Polynomial).coef.tolist())
    for coefficient in reversed(lower):
        total = code.multiply_add(total, x, coefficient)
    return total


def _odd(
    code: Code, x: Value, exact: Callable[[float], float], limit: float, degree: int, far: Value
) -> Value:
    """An odd function: a polynomial up to `limit`, and beyond it `far` with the sign of `x`."""

    def excess(square: float) -> float:
        return exact(math.sqrt(square)) / math.sqrt(square) - 1

    size = absolute(code, x)
    near = _fitted(code, code.fmul(x, x), excess, (0, limit**2), degree)
    is_near = code.fcmp_ordered("<", size, x.type(limit))
    return _with_sign_of(code, x, code.select(is_near, code.multiply_add(near, size, size), far))


def exp(code: Code, x: Value) -> Value:
    constant = x.type
    shift, scale = constant(0.0), constant(1.0)
    for beyond, amount in ((">", _SHIFT), ("<", -_SHIFT)):
        is_far = code.fcmp_ordered(beyond, x, constant(2 * amount))
        shift = code.select(is_far, constant(amount), shift)
        scale = code.select(is_far, constant(math.exp(amount)), scale)
    return code.fmul(vectors.exp(code, _at_most(code, code.fsub(x, shift), 2 * _SHIFT)), scale)


def tanh(code: Code, x: Value) -> Value:
    one, size = x.type(1.0), _at_most(code, absolute(code, x), 10.0)
    rest = code.fdiv(x.type(2.0), code.fadd(vectors.exp(code, code.fadd(size, size)), one))
    return _odd(code, x, math.tanh, 0.625, 5, code.fsub(one, rest))


def erf(code: Code, x: Value) -> Value:
    beyond = code.fsub(_at_most(code, absolute(code, x), 4.0), x.type(1.0))
    logarithm = _fitted(code, beyond, lambda t: math.log(math.erfc(1 + t)), (0, 3), 8)
    return _odd(code, x, math.erf, 1.0, 6, code.fsub(x.type(1.0), vectors.exp(code, logarithm)))
