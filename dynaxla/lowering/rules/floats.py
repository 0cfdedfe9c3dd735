"""Ops on the representation of numbers: signs, exponents, infinities, and complex parts."""

import math

import torch

from dynaxla import hlo
from dynaxla.compat.operators import angle_reads_sign_bit
from dynaxla.errors import require
from dynaxla.hlo import Operand, Value
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import bits_of, in_double
from dynaxla.lowering.promotion import TORCH_TYPES, cast
from dynaxla.lowering.table import Op, pointwise, rule
from dynaxla.lowering.transcendental import normalized_bits


@pointwise(aten.signbit.default, computes_in="operands")
def sign_bit(x: Value) -> Value:
    return (bits_of(x) if x.dtype.is_float else x) < 0


@pointwise(aten.copysign.Tensor, aten.copysign.Scalar)
def copy_sign(x: Value, sign: Value) -> Value:
    return hlo.where(sign_bit(sign), -hlo.absolute(x), hlo.absolute(x))


@pointwise(aten.nextafter.default, computes_in="operands")
def next_after(x: Value, towards: Value) -> Value:
    require(x.dtype.is_float, "its operands are not floats")
    return hlo.elementwise("chlo.next_after", x, towards)


@rule(aten.frexp.Tensor)
def split_exponent(op: Op, x: Value) -> tuple[Value, Value]:
    x = hlo.widen(x)
    precision, half = (23, 126) if x.dtype is hlo.f32 else (52, 1022)
    bits, raised = normalized_bits(x)
    exponent = ((bits >> precision) & (2 * half + 3)) - half
    mantissa = hlo.bitcast(bits - (exponent << precision), x.dtype)
    ordinary = hlo.is_finite(x) & hlo.ne(x, 0)
    return hlo.where(ordinary, mantissa, x), hlo.where(ordinary, exponent - raised, 0)


@rule(aten.ldexp.Tensor)
def scale_by_power_of_two(op: Op, x: Value, exponent: Value) -> Value:
    if not exponent.dtype.is_integer:
        return cast(x, op.dtype.widened) * hlo.power(2, cast(exponent, op.dtype.widened))
    # In two steps, for the power alone may overflow.
    wide = hlo.c128 if op.dtype.is_complex else hlo.f64
    exponent = hlo.clamp(cast(exponent, hlo.f64), -2044, 2046)
    half = hlo.floor(exponent * 0.5)
    return (
        cast(x, wide) * cast(hlo.power(2, half), wide) * cast(hlo.power(2, exponent - half), wide)
    )


@pointwise(aten.isinf.default, computes_in="operands")
def is_infinite(x: Value) -> Value:
    if x.dtype.is_complex:
        return is_infinite(hlo.real(x)) | is_infinite(hlo.imag(x))
    return hlo.eq(hlo.absolute(x), math.inf) if x.dtype.is_float else hlo.ne(x, x)


@pointwise(aten.isposinf.default, computes_in="operands")
def is_positive_infinity(x: Value) -> Value:
    require(not x.dtype.is_complex, "its operand is complex")
    return is_infinite(x) & (x > 0)


@pointwise(aten.isneginf.default, computes_in="operands")
def is_negative_infinity(x: Value) -> Value:
    require(not x.dtype.is_complex, "its operand is complex")
    return is_infinite(x) & (x < 0)


@rule(aten.nan_to_num.default)
def nan_to_num(op: Op, x: Value, *replacements: Operand | None) -> Value:
    if x.dtype.is_complex:
        parts = (nan_to_num(op, part, *replacements) for part in (hlo.real(x), hlo.imag(x)))
        return hlo.make_complex(*parts)
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(TORCH_TYPES[x.dtype]).max
    nan, high, low = (
        cast(default if given is None else given, x.dtype)
        for given, default in zip(replacements, (0, largest, -largest), strict=True)
    )
    finite = hlo.where(hlo.eq(x, math.inf), high, hlo.where(hlo.eq(x, -math.inf), low, x))
    return hlo.where(hlo.is_nan(x), nan, finite)


@pointwise(aten.hypot.default, floats_only=True)
@in_double
def hypotenuse(a: Value, b: Value) -> Value:
    length = hlo.absolute(hlo.make_complex(a, b))
    return hlo.where(is_infinite(a) | is_infinite(b), math.inf, length)


@rule(aten.complex.default)
def from_parts(op: Op, real: Value, imaginary: Value) -> Value:
    require(real.dtype is imaginary.dtype is op.dtype.real, "its parts differ in dtype")
    return hlo.make_complex(real, imaginary)


@rule(aten.polar.default)
def from_polar(op: Op, radius: Value, angle: Value) -> Value:
    require(radius.dtype is angle.dtype is op.dtype.real, "its parts differ in dtype")
    return hlo.make_complex(radius * hlo.cos(angle), radius * hlo.sin(angle))


@rule(aten.angle.default)
def angle(op: Op, x: Value) -> Value:
    if x.dtype.is_complex:
        return hlo.atan2(hlo.imag(x), hlo.real(x))
    x = cast(x, op.dtype)
    is_negative = sign_bit(x) & ~hlo.is_nan(x) if angle_reads_sign_bit() else x < 0
    return hlo.where(is_negative, math.pi, hlo.where(hlo.is_nan(x), x, 0))


pointwise(aten._conj_physical.default, aten.conj_physical.default)(hlo.conjugate)
