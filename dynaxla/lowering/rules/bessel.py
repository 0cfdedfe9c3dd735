"""Bessel functions of order 0 and 1, in float64: power series near zero, Hankel's beyond.

The series are those of the NIST Digital Library of Mathematical Functions, chapter 10.
"""

import functools
import math
from collections.abc import Callable

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import in_double, polynomial
from dynaxla.lowering.table import pointwise

_EULER_GAMMA = 0.5772156649015329
_POWER_TERMS = 32


def _power_series(
    order: int, x: Value, sign: int, weight: Callable[[int], float] = lambda k: 1
) -> Value:
    """I with `sign` 1, J with -1; `weight` scales each term."""
    terms = [
        sign**k * weight(k) / (math.factorial(k) * math.factorial(k + order))
        for k in range(_POWER_TERMS)
    ]
    series = polynomial(x * x * 0.25, terms)
    return series * (x * 0.5) if order else series


def _logarithmic_series(order: int, x: Value, sign: int) -> Value:
    """What the functions of the second kind share."""

    def mean_digamma(k: int) -> float:
        return sum(1 / j for n in (k, k + order) for j in range(1, n + 1)) / 2 - _EULER_GAMMA

    first_kind = _power_series(order, x, sign)
    series = hlo.log(x * 0.5) * first_kind - _power_series(order, x, sign, mean_digamma)
    return series + sign / x if order else series


def _hankel_terms(order: int, count: int) -> list[float]:
    factors = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, count)]
    return [math.prod(factors[:k]) for k in range(count)]


def _oscillation(order: int, x: Value) -> tuple[Value, Value]:
    """J and Y for a large `x`."""
    terms, square = _hankel_terms(order, 24), -1 / (x * x)
    p, q = polynomial(square, terms[::2]), polynomial(square, terms[1::2]) / x
    phase, amplitude = x - (2 * order + 1) * math.pi / 4, hlo.rsqrt(x * (math.pi / 2))
    cosine, sine = hlo.cos(phase), hlo.sin(phase)
    return amplitude * (p * cosine - q * sine), amplitude * (p * sine + q * cosine)


def _with_parity(order: int, x: Value, of_magnitude: Value) -> Value:
    return hlo.where(x < 0, -of_magnitude, of_magnitude) if order else of_magnitude


def bessel_j(order: int, x: Value) -> Value:
    r = hlo.absolute(x)
    value = hlo.where(r < 12, _power_series(order, r, -1), _oscillation(order, r)[0])
    return _with_parity(order, x, value)


def bessel_y(order: int, x: Value) -> Value:
    near = _logarithmic_series(order, x, -1) * (2 / math.pi)
    return hlo.where(hlo.eq(x, 0), -math.inf, hlo.where(x < 12, near, _oscillation(order, x)[1]))


def scaled_bessel_i(order: int, x: Value) -> Value:
    r = hlo.absolute(x)
    far = polynomial(-1 / r, _hankel_terms(order, 30)) * hlo.rsqrt(r) * (2 * math.pi) ** -0.5
    return _with_parity(order, x, hlo.where(r < 18, _power_series(order, r, 1) * hlo.exp(-r), far))


def bessel_i(order: int, x: Value) -> Value:
    return scaled_bessel_i(order, x) * hlo.exp(hlo.absolute(x))


def scaled_bessel_k(order: int, x: Value) -> Value:
    near = _logarithmic_series(order, x, 1) * hlo.exp(x) * (1 if order else -1)
    far = polynomial(1 / x, _hankel_terms(order, 18)) * hlo.rsqrt(x * (2 / math.pi))
    return hlo.where(hlo.eq(x, 0), math.inf, hlo.where(x < 8.5, near, far))


def bessel_k(order: int, x: Value) -> Value:
    return scaled_bessel_k(order, x) * hlo.exp(-x)


for _function, _by_order in (
    (bessel_j, [aten.special_bessel_j0, aten.special_bessel_j1]),
    (bessel_y, [aten.special_bessel_y0, aten.special_bessel_y1]),
    (bessel_i, [aten.i0, aten.special_i1]),
    (bessel_i, [aten.special_modified_bessel_i0, aten.special_modified_bessel_i1]),
    (scaled_bessel_i, [aten.special_i0e, aten.special_i1e]),
    (bessel_k, [aten.special_modified_bessel_k0, aten.special_modified_bessel_k1]),
    (
        scaled_bessel_k,
        [aten.special_scaled_modified_bessel_k0, aten.special_scaled_modified_bessel_k1],
    ),
):
    for _order, _op in enumerate(_by_order):
        pointwise(_op.default)(in_double(functools.partial(_function, _order)))


@pointwise(aten.special_spherical_bessel_j0.default)
def spherical_bessel_j0(x: Value) -> Value:
    infinite = hlo.eq(hlo.absolute(x), math.inf)
    return hlo.where(hlo.eq(x, 0), 1, hlo.where(infinite, 0, hlo.sin(x) / x))
