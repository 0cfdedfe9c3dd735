"""Vectorized forms of the functions for which XLA:CPU calls libm on each element."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value, rounding
from dynaxla.lowering import numerics, transcendental
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.rules import arithmetic
from dynaxla.lowering.rules.floats import sign_bit
from dynaxla.lowering.table import pointwise
from dynaxla.lowering.transcendental import odd_series, odd_tail, with_sign_of
from dynaxla.targets.cpu.loops import replaced_if

# Below this, calling libm costs less than compiling these forms.
_FEWEST_ELEMENTS = 4096

# Up to here, a count of quarter turns has at most 20 bits, so its product with a 33-bit part of pi
# is exact in float64.
_LARGEST_ANGLE = 2.0**20
_BITS_OF_A_PART = 33
_PI = Fraction("3.14159265358979323846264338327950288419716939937510")


def _parts_of_pi(count: int) -> list[float]:
    rest, parts = _PI, []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(rest)
        leading = math.trunc(math.ldexp(mantissa, _BITS_OF_A_PART))
        parts.append(math.ldexp(leading, exponent - _BITS_OF_A_PART))
        rest -= Fraction(parts[-1])
    return [*parts, float(rest)]


_REDUCTIONS = {hlo.f32: _parts_of_pi(2), hlo.f64: _parts_of_pi(4)}
_SINE_TAILS = {hlo.f32: odd_tail(math.sin, math.pi / 2, 4), hlo.f64: transcendental.sine_tail(10)}


def _sine(x: Value, shift: float) -> Value:
    """``sin(x + shift * pi)`` in float64, as precise as `x`, by Cody and Waite's reduction."""
    angle = hlo.convert(x, hlo.f64)
    half_turns = hlo.floor(angle * (1 / math.pi) + (0.5 + shift))
    for part in _REDUCTIONS[x.dtype]:
        angle = angle - (half_turns - shift) * part
    sine = odd_series(angle, _SINE_TAILS[x.dtype])
    sine = hlo.where(hlo.eq(hlo.floor(half_turns * 0.5), half_turns * 0.5), sine, -sine)
    return sine if shift else hlo.where(hlo.eq(x, 0), hlo.convert(x, hlo.f64), sine)


def _periodic(op: Any, name: str, form: Callable[[Value], Value]) -> None:
    @pointwise(op, target="cpu")
    def periodic(x: Value) -> Value:
        if not x.dtype.is_float or x.volume < _FEWEST_ELEMENTS:
            return NotImplemented

        def fast() -> Value:
            return hlo.convert(form(x), x.dtype)

        def general() -> Value:
            # Small angles keep the fast form, so no result depends on the other elements.
            return hlo.where(hlo.absolute(x) > _LARGEST_ANGLE, hlo.elementwise(name, x), fast())

        return replaced_if(numerics.anywhere(hlo.absolute(x) > _LARGEST_ANGLE), fast(), general)


_periodic(aten.sin.default, "sine", lambda x: _sine(x, 0))
_periodic(aten.cos.default, "cosine", lambda x: _sine(x, 0.5))
_periodic(aten.tan.default, "tan", lambda x: _sine(x, 0) / _sine(x, 0.5))


def _of_float32(op: Any) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(form: Callable[..., Value]) -> Callable[..., Value]:
        @pointwise(op, target="cpu")
        def checked(*operands: Value) -> Value:
            is_large = max(x.volume for x in operands) >= _FEWEST_ELEMENTS
            return form(*operands) if is_large and operands[0].dtype is hlo.f32 else NotImplemented

        return form

    return register


_ARCTANGENT_TAIL = odd_tail(math.atan, 1, 8)
_ARCSINE_TAIL = odd_tail(math.asin, 0.5, 5)


@_of_float32(aten.atan.default)
def arctangent(x: Value) -> Value:
    is_steep = hlo.absolute(x) > 1
    angle = odd_series(hlo.where(is_steep, 1 / x, x), _ARCTANGENT_TAIL)
    return hlo.where(is_steep, with_sign_of(x, hlo.as_value(math.pi / 2, x.dtype)) - angle, angle)


@_of_float32(aten.atan2.default)
def angle_of_point(y: Value, x: Value) -> Value:
    rise, run = hlo.absolute(y), hlo.absolute(x)
    slope = numerics.true_divide(hlo.minimum(rise, run), hlo.maximum(rise, run))
    # Two zeros and two infinities have no quotient.
    slope = hlo.where(hlo.eq(rise, run), hlo.where(rise > 0, hlo.as_value(1, x.dtype), 0), slope)
    angle = odd_series(slope, _ARCTANGENT_TAIL)
    angle = hlo.where(rise > run, math.pi / 2 - angle, angle)
    angle = hlo.where(sign_bit(x), math.pi - angle, angle)
    return hlo.where(sign_bit(y), -angle, angle)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether ``|x| > 1/2``, and then half of ``acos(|x|)``, or else ``asin(x)``."""
    is_outer = hlo.absolute(x) > 0.5
    folded = hlo.where(is_outer, hlo.sqrt((1 - hlo.absolute(x)) * 0.5), x)
    return is_outer, odd_series(folded, _ARCSINE_TAIL)


@_of_float32(aten.asin.default)
def arcsine(x: Value) -> Value:
    is_outer, angle = _small_arcsine(x)
    return hlo.where(is_outer, with_sign_of(x, math.pi / 2 - 2 * angle), angle)


@_of_float32(aten.acos.default)
def arccosine(x: Value) -> Value:
    is_outer, angle = _small_arcsine(x)
    outer = hlo.where(x < 0, math.pi - 2 * angle, 2 * angle)
    return hlo.where(is_outer, outer, math.pi / 2 - angle)


@_of_float32(aten.exp2.default)
def power_of_two(x: Value) -> Value:
    """Exact for whole numbers. The scale comes in two halves, since it may overflow alone."""
    whole = hlo.floor(hlo.clamp(x, -160, 160) + 0.5)
    exponent = hlo.convert(whole, hlo.i32)
    result = hlo.exp(hlo.clamp(x - whole, -1, 1) * math.log(2))
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * hlo.bitcast((half + 127) << 23, hlo.f32)
    return result


@arithmetic.reciprocal_root.on("cpu")
def inverse_of_root(x: Value) -> Value:
    """As eager computes it. XLA's own refines an estimate, which differs between processors."""
    return 1 / numerics.opaque(hlo.sqrt(x)) if x.dtype.is_float else hlo.rsqrt(x)


# Below this, float64 tells a quotient of two float32 from the next whole number, and holds the
# product of its whole part with the divisor.
_LARGEST_QUOTIENT = 2.0**28


@arithmetic.truncated_remainder.on("cpu")
def remainder_in_double(a: Value, b: Value) -> Value:
    size = max(x.volume for x in (a, b))
    if a.dtype is not hlo.f32 or size < _FEWEST_ELEMENTS:
        return hlo.remainder(a, b)

    wide, divisor = (hlo.convert(hlo.absolute(x), hlo.f64) for x in (a, b))
    rest = hlo.convert(wide - hlo.floor(numerics.true_divide(wide, divisor)) * divisor, hlo.f32)
    limit = hlo.absolute(b) * _LARGEST_QUOTIENT
    is_rare = numerics.anywhere(~((hlo.absolute(a) < limit) & (limit < math.inf)))
    return replaced_if(is_rare, hlo.where(sign_bit(a), -rest, rest), lambda: hlo.remainder(a, b))


@rounding.uncontracted.on("cpu")
def behind_its_barrier(total: Value) -> Value:
    """The CPU's flags keep barriers until fusion is over, so nothing more is needed."""
    return total
