"""The gamma and error functions and their relatives. Most are computed in float64."""

import functools
import math

import numpy as np
import torch

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.lowering import transcendental
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import anywhere, in_double, polynomial
from dynaxla.lowering.promotion import Rounding
from dynaxla.lowering.table import pointwise
from dynaxla.lowering.transcendental import with_sign_of

_SQRT_HALF = math.sqrt(0.5)
_LOG_2PI = math.log(2 * math.pi)


def _zeta_minus_one(k: int) -> float:
    return torch.special.zeta(torch.tensor(k, dtype=torch.float64), 2).item()


@functools.cache
def _lgamma_around_2() -> list[float]:
    """Taylor's series, whose terms fall by a factor of 4 up to half a unit away."""
    return [0, 1 - np.euler_gamma, *((-1) ** k * _zeta_minus_one(k) / k for k in range(2, 28))]


_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
# From this argument on, the asymptotic series reaches float64's precision.
_STIRLING_FROM = 10.5


def _lgamma_of_positive(x: Value) -> Value:
    """XLA's has no right digit near the zeros at 1 and 2. This steps from around 2 to `x`."""
    whole = hlo.floor(x + 0.5)
    offset = x - whole
    steps = hlo.where(whole < 1, x * (x + 1), hlo.where(whole < 2, x, 1))
    for n in range(2, int(_STIRLING_FROM)):
        steps = hlo.where(whole > n, steps * (offset + n), steps)
    is_far = x >= _STIRLING_FROM
    logarithm = hlo.log(hlo.where(is_far, x, steps))
    near = polynomial(offset, _lgamma_around_2()) + hlo.where(whole < 2, -logarithm, logarithm)
    correction = polynomial(1 / (x * x), _STIRLING) / x + (_LOG_2PI - 1) / 2
    return hlo.where(is_far, (x - 0.5) * (logarithm - 1) + correction, near)


@pointwise(aten.lgamma.default)
@in_double
def lgamma(x: Value) -> Value:
    r = hlo.absolute(x)
    direct = _lgamma_of_positive(r)
    angle = hlo.absolute(r - hlo.elementwise("round_nearest_even", r)) * math.pi
    sine = transcendental.odd_series(angle, transcendental.sine_tail(10))
    reflected = hlo.where(r < 1e-20, direct, -hlo.log(r * sine * (1 / math.pi)) - direct)
    is_pole = hlo.eq(r, math.inf) | ((x < 0) & hlo.eq(angle, 0))
    return hlo.where(is_pole, math.inf, hlo.where(x < 0, reflected, direct))


@pointwise(aten.mvlgamma.default)
def multivariate_lgamma(x: Value, p: int) -> Value:
    require(p >= 1, "p is not positive")
    terms = (lgamma(x - i / 2) for i in range(p))
    return sum(terms, hlo.as_value(p * (p - 1) * math.log(math.pi) / 4, x.dtype))


@pointwise(aten.digamma.default)
@in_double
def digamma(x: Value) -> Value:
    return hlo.where(hlo.eq(x, 0), -1 / x, hlo.elementwise("chlo.digamma", x))


@pointwise(aten.special_zeta)
@in_double
def zeta(s: Value, q: Value) -> Value:
    """XLA's series does not reach far below zero, so the negative terms are summed by symmetry."""

    def series(start: Value) -> Value:
        return hlo.elementwise("chlo.zeta", s, start)

    fraction = q - hlo.floor(q)
    below_zero = hlo.power(-1, s) * (series(1 - fraction) - series(1 - q))
    result = hlo.where(q > 0, series(q), series(fraction) + below_zero)
    result = hlo.where((q <= 0) & hlo.eq(fraction, 0), math.inf, result)
    return hlo.where(hlo.eq(s, 1), math.inf, hlo.where(s < 1, math.nan, result))


@pointwise(aten.polygamma.default)
def polygamma(n: int, x: Value) -> Value:
    require(0 <= n <= 170, "its order is out of range")
    if n == 0:
        return digamma(x)
    if n == 1:
        return _trigamma(x)
    return zeta(hlo.as_value(n + 1, x.dtype), x) * ((-1.0) ** (n + 1) * math.factorial(n))


def _trigamma(x: Value) -> Value:
    """By reflection in the operand's precision, as in torch, where the poles are thus finite."""
    tail = hlo.elementwise("chlo.zeta", 2, hlo.where(x < 0.5, 1 - x, x))
    sine = hlo.sin(x * math.pi)
    return hlo.where(x < 0.5, math.pi**2 / (sine * sine) - tail, tail)


@pointwise(aten.special_erfcx.default)
@in_double
def erfcx(x: Value) -> Value:
    terms = [(-1) ** k * math.prod(range(1, 2 * k, 2)) / 2**k for k in range(8)]
    asymptote = polynomial(1 / (x * x), terms) / (x * math.sqrt(math.pi))
    return hlo.where(x > 25, asymptote, hlo.exp(x * x) * hlo.elementwise("chlo.erfc", x))


def _inverse_erf(x: Value, complement: Value) -> Value:
    """`complement` is ``1 - |x|``, with the digits that `x` lacks near 1.

    XLA's loses them, so its result, or an asymptote, only starts Halley's method on log erfc.
    """
    rough, target = hlo.elementwise("chlo.erf_inv", x), hlo.log(complement)
    asymptote = hlo.sqrt(-target - 0.5 * hlo.log(-math.pi * target))
    y = hlo.where(complement < 1e-14, asymptote, hlo.absolute(rough))
    for _ in range(2):
        scaled = erfcx(y)
        slope = (2 / math.sqrt(math.pi)) / scaled
        step = (hlo.log(scaled) - y * y - target) / slope
        y = y + step / (1 + step * (0.5 * slope - y))
    is_tail = (complement > 0) & (complement < 0.4)
    return hlo.where(is_tail, with_sign_of(x, y), hlo.where(complement < 0, math.nan, rough))


@pointwise(aten.erfinv.default, floats_only=True)
def erfinv(x: Value) -> Value:
    """XLA's is some units off in float32, which the gradient, ``exp(y * y)``, magnifies."""
    if x.dtype is hlo.f32:
        return in_double(functools.partial(hlo.elementwise, "chlo.erf_inv"))(x)
    return _inverse_erf(x, 1 - hlo.absolute(x))


@pointwise(aten.special_log_ndtr.default)
@in_double
def log_ndtr(x: Value) -> Value:
    t = x * _SQRT_HALF
    upper = transcendental.log1p(transcendental.erfc(t) * -0.5)
    return hlo.where(x < -1, hlo.log(erfcx(-t) * 0.5) - t * t, upper)


@pointwise(aten.special_ndtri.default)
@in_double
def ndtri(p: Value) -> Value:
    return _inverse_erf(2 * p - 1, 2 * hlo.minimum(p, 1 - p)) * math.sqrt(2)


def _lower_series(a: Value, x: Value, wanted: Value) -> Value:
    def step(n: Value, term: Value, total: Value) -> list[Value]:
        term = term * x / (a + n)
        return [n + 1, term, total + term]

    start = [hlo.as_value(1, a.dtype), 1 / a, 1 / a]
    return hlo.loop(start, lambda n, term, total: anywhere(wanted & (term > total * 1e-17)), step)[
        2
    ]


def _upper_fraction(a: Value, x: Value, wanted: Value) -> Value:
    """Legendre's continued fraction, by Lentz's method."""

    def step(n: Value, c: Value, d: Value, total: Value) -> list[Value]:
        numerator, denominator = n * (a - n), x - a + (2 * n + 1)
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        return [n + 1, c, d, total * c * d]

    def unsettled(n: Value, c: Value, d: Value, total: Value) -> Value:
        return anywhere(wanted & (hlo.absolute(c * d - 1) > 1e-14))

    first = 1 / (x - a + 1)
    start = [hlo.as_value(1, a.dtype), hlo.full(first.shape, math.inf, a.dtype), first, first]
    return hlo.loop(start, unsettled, step)[3]


def _incomplete_gamma(a: Value, x: Value) -> tuple[Value, Value]:
    a, x = hlo.broadcast_all(a, x)
    ordinary = (a > 0) & (x > 0) & hlo.is_finite(a + x)
    small = x < a + 1
    factor = hlo.exp(a * hlo.log(x) - x - lgamma(a))
    lower = factor * _lower_series(a, x, ordinary & small)
    upper = factor * _upper_fraction(a, x, ordinary & ~small)
    undefined = (a < 0) | (x < 0) | hlo.eq(a, x) | hlo.is_nan(a + x)
    limit = hlo.where(undefined, math.nan, hlo.convert(x > a, a.dtype))
    return (
        hlo.where(ordinary, hlo.where(small, lower, 1 - upper), limit),
        hlo.where(ordinary, hlo.where(small, 1 - lower, upper), 1 - limit),
    )


@pointwise(aten.igamma.default, floats_only=True)
@in_double
def lower_gamma(a: Value, x: Value) -> Value:
    return _incomplete_gamma(a, x)[0]


@pointwise(aten.igammac.default, floats_only=True)
@in_double
def upper_gamma(a: Value, x: Value) -> Value:
    return _incomplete_gamma(a, x)[1]


@pointwise(aten.xlogy)
def xlogy(x: Value, y: Value, *, rounded: Rounding) -> Value:
    return hlo.where(hlo.eq(x, 0) & ~hlo.is_nan(y), 0, x * rounded(hlo.log(y)))


@pointwise(aten.special_xlog1py)
def xlog1py(x: Value, y: Value, *, rounded: Rounding) -> Value:
    return hlo.where(hlo.eq(x, 0) & ~hlo.is_nan(y), 0, x * rounded(transcendental.log1p(y)))


@pointwise(aten.special_entr.default)
def entropy(x: Value) -> Value:
    return hlo.where(x < 0, -math.inf, hlo.where(hlo.eq(x, 0), x, -x * hlo.log(x)))


@pointwise(aten.logit.default)
def logit(x: Value, eps: float | None, *, rounded: Rounding) -> Value:
    if eps is not None and eps >= 0:
        low, high = rounded(eps), rounded(1 - rounded(eps))
        x = hlo.where(x < low, low, hlo.where(x > high, high, x))
    return hlo.log(rounded(x / rounded(1 - x)))


@pointwise(aten.logit_backward.default)
def logit_backward(grad: Value, x: Value, eps: float | None, *, rounded: Rounding) -> Value:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    is_outside = (x < rounded(low)) | (x > rounded(1 - rounded(low)))
    return hlo.where(is_outside, outside, grad / rounded(x * rounded(1 - x)))


@pointwise(aten.sinc.default)
def sinc(x: Value) -> Value:
    angle = x * math.pi
    return hlo.where(hlo.eq(x, 0), 1, hlo.sin(angle) / angle)
