"""Elementary functions of real floats, where XLA's own are more than a few ulps off.

Each is straight-line arithmetic around XLA's `exp` and `log`, so it fuses and vectorizes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.lowering.numerics import bits_of, in_double, opaque, polynomial

_MANTISSA_BITS = {hlo.f32: 23, hlo.f64: 52}
_SMALLEST_NORMAL = {hlo.f32: 2.0**-126, hlo.f64: 2.0**-1022}


def fitted(function: Callable[[float], float], end: float, degree: int) -> list[float]:
    """Coefficients of a nearly best polynomial from 0 to `end`, good for a float32 result."""
    series: Any = Chebyshev.interpolate(np.vectorize(function), degree, domain=[0, end])
    return series.convert(kind=Polynomial).coef.tolist()


def odd_tail(function: Callable[[float], float], end: float, degree: int) -> list[float]:
    """The `tail` for `odd_series` that fits `function` up to `end`."""
    return fitted(lambda s: (function(math.sqrt(s)) / math.sqrt(s) - 1) / s, end * end, degree)


def odd_series(x: Value, tail: list[float]) -> Value:
    """``x + x**3 * tail(x**2)``. The leading term is exact, and zero keeps its sign."""
    square = x * x
    return hlo.where(hlo.eq(x, 0), x, x + x * (square * polynomial(square, tail)))


def sine_tail(terms: int) -> list[float]:
    return [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in range(terms)]


def with_sign_of(x: Value, magnitude: Value) -> Value:
    return hlo.where(x < 0, -magnitude, magnitude)


# Below this, 1 - 2 / (exp(2x) + 1) cancels.
_TANH_SWITCH = 0.625
_TANH_TAIL = odd_tail(math.tanh, _TANH_SWITCH, 4)


def tanh(x: Value) -> Value:
    """XLA's is 1 from 8 on in float32, where the true value rounds to 1 only from 9 on."""
    r = hlo.absolute(x)
    near = odd_series(x, _TANH_TAIL) if x.dtype is hlo.f32 else hlo.tanh(x)
    return hlo.where(r < _TANH_SWITCH, near, with_sign_of(x, 1 - 2 / (hlo.exp(r + r) + 1)))


def _half_exp_plus(r: Value, sign: int) -> Value:
    """``(exp(r) + sign * exp(-r)) / 2``, which is finite for a little longer than ``exp(r)``."""
    is_large = r > 40
    power = opaque(hlo.exp(hlo.where(is_large, r * 0.5, r)))
    return hlo.where(is_large, opaque(power * 0.5) * power, power * 0.5 + (sign * 0.5) / power)


def cosh(x: Value) -> Value:
    return _half_exp_plus(hlo.absolute(x), 1)


def sinh(x: Value) -> Value:
    r, terms = hlo.absolute(x), 4 if x.dtype is hlo.f32 else 8
    near = odd_series(x, [1 / math.factorial(2 * k + 3) for k in range(terms)])
    return hlo.where(r < 1, near, with_sign_of(x, _half_exp_plus(r, -1)))


def log1p(x: Value) -> Value:
    """In float64 XLA's is 128 ulps off near -0.4. This adds back what ``1 + x`` rounds away."""
    if x.dtype is not hlo.f64:
        return hlo.log1p(x)
    total = opaque(1 + x)
    lost = hlo.where((x > -1) & (x < math.inf), (x - opaque(total - 1)) / total, 0)
    return hlo.where(hlo.eq(total, 1), x, hlo.log(total) + lost)


def atanh(x: Value) -> Value:
    r = hlo.absolute(x)
    return hlo.where(r < 1e-9, x, with_sign_of(x, 0.5 * log1p((r + r) / (1 - r))))


def asin(x: Value) -> Value:
    """XLA halves its operand on the way, which loses the last bit of the smallest ones."""
    return hlo.where(hlo.absolute(x) < 1e-9, x, hlo.elementwise("chlo.asin", x))


def atan(x: Value) -> Value:
    """In float64, newer XLA has a form for ``atan2(x, 1)`` that is 3 ulps off. Hide the 1."""
    if x.dtype is not hlo.f64:
        return hlo.elementwise("chlo.atan", x)
    return hlo.atan2(x, hlo.where(hlo.is_nan(x), x, 1))


def normalized_bits(x: Value) -> tuple[Value, Value]:
    """The bits of `x`, scaled up if it is a denormal, and by how many powers of two."""
    shift, is_denormal = _MANTISSA_BITS[x.dtype], hlo.absolute(x) < _SMALLEST_NORMAL[x.dtype]
    bits = bits_of(hlo.where(is_denormal, x * 2.0**shift, x))
    return bits, hlo.where(is_denormal, hlo.as_value(shift, bits.dtype), 0)


def exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """Of a positive number, as floats, with the mantissa between √½ and √2."""
    shift, (bits, raised) = _MANTISSA_BITS[x.dtype], normalized_bits(x)
    exponent = (bits - bits_of(hlo.as_value(math.sqrt(0.5), x.dtype))) >> shift
    mantissa = hlo.bitcast(bits - (exponent << shift), x.dtype)
    return hlo.convert(hlo.convert(exponent - raised, hlo.i32), x.dtype), mantissa


def _log_by_parts(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """`combine` gets the exponent and the natural logarithm of the mantissa."""
    exponent, mantissa = exponent_and_mantissa(x)
    is_ordinary = (x > 0) & (x < math.inf)
    logarithm = hlo.log(hlo.where(is_ordinary, mantissa, x))
    return combine(hlo.where(is_ordinary, exponent, 0), logarithm)


def log2(x: Value) -> Value:
    """Exact at powers of two, for programs that round the result."""
    return _log_by_parts(x, lambda exponent, rest: exponent + rest * math.log2(math.e))


# The first part has so few bits that its product with an exponent is exact.
_LOG10_2 = (1233 / 4096, 4.605038981195214e-06)


def log10(x: Value) -> Value:
    """Exact at powers of ten."""
    high, low = _LOG10_2
    return _log_by_parts(x, lambda e, rest: e * high + (e * low + rest * math.log10(math.e)))


_ERF_NEAR = fitted(lambda s: math.erf(math.sqrt(s)) / math.sqrt(s) - 1, 1, 6)
_LOG_ERFC_FROM_1 = fitted(lambda t: math.log(math.erfc(1 + t)), 3, 8)


def erf(x: Value) -> Value:
    """In float32 XLA's wavers by 5 ulps below 1, and reaches it early."""
    if x.dtype is not hlo.f32:
        return hlo.erf(x)
    r = hlo.absolute(x)
    far = 1 - hlo.exp(polynomial(hlo.minimum(r - 1, 3), _LOG_ERFC_FROM_1))
    return hlo.where(r < 1, x + x * polynomial(x * x, _ERF_NEAR), with_sign_of(x, far))


def _error_of_square(x: Value) -> Value:
    """What ``x * x`` rounds away in float64."""
    high = hlo.bitcast(bits_of(x) & -(2**27), x.dtype)
    # The minimum keeps the product out of a fused multiply-add.
    return (high * high - hlo.minimum(x * x, 1e4)) + (x - high) * (x + high)


def erfc(x: Value) -> Value:
    """From 1 on, XLA's takes `exp` of the rounded square, which costs up to 500 ulps."""
    if x.dtype is hlo.f32:
        return in_double(lambda wide: hlo.elementwise("chlo.erfc", wide))(x)
    correction = hlo.where((x >= 1) & (x < 30), 1 - _error_of_square(x), 1)
    # XLA's gives zero for a denormal result. So far out, the asymptotic series is exact enough.
    series = polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(7)])
    farthest = hlo.exp(-hlo.minimum(x * x, 1e4)) * (series / (x * math.sqrt(math.pi)))
    far = hlo.where(x > 26.5, farthest, hlo.elementwise("chlo.erfc", x))
    return hlo.where(x < 1, 1 - hlo.erf(x), far * correction)
