"""Elementary functions of one operand."""

import functools
import math
from collections.abc import Callable

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.lowering import numerics, transcendental
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.rules.arithmetic import reciprocal_root, truncate
from dynaxla.lowering.table import Op, pointwise, rule

_DIRECT = {
    aten.exp: "exponential",
    aten.expm1: "exponential_minus_one",
    aten.log: "log",
    aten.sqrt: "sqrt",
    aten.sin: "sine",
    aten.cos: "cosine",
    aten.tan: "tan",
    aten.acos: "chlo.acos",
    aten.acosh: "chlo.acosh",
    aten.asinh: "chlo.asinh",
}
for _op, _name in _DIRECT.items():
    pointwise(_op.default)(functools.partial(hlo.elementwise, _name))


def _by_kind(of_real: Callable[[Value], Value], name: str, x: Value) -> Value:
    return hlo.elementwise(name, x) if x.dtype.is_complex else of_real(x)


_ONLY_COMPLEX_IS_DIRECT = {
    aten.log1p: (transcendental.log1p, "log_plus_one"),
    aten.tanh: (transcendental.tanh, "tanh"),
    aten.asin: (transcendental.asin, "chlo.asin"),
    aten.atan: (transcendental.atan, "chlo.atan"),
    aten.cosh: (transcendental.cosh, "chlo.cosh"),
    aten.sinh: (transcendental.sinh, "chlo.sinh"),
    aten.atanh: (transcendental.atanh, "chlo.atanh"),
}
for _op, _forms in _ONLY_COMPLEX_IS_DIRECT.items():
    pointwise(_op.default)(functools.partial(_by_kind, *_forms))

pointwise(aten.rsqrt.default)(reciprocal_root)
pointwise(aten.atan2.default, floats_only=True)(hlo.atan2)
pointwise(aten.erf.default, floats_only=True)(transcendental.erf)
pointwise(aten.erfc.default, floats_only=True)(transcendental.erfc)


@pointwise(aten.log2.default)
def log2(x: Value) -> Value:
    return hlo.log(x) * math.log2(math.e) if x.dtype.is_complex else transcendental.log2(x)


@pointwise(aten.log10.default)
def log10(x: Value) -> Value:
    return hlo.log(x) * math.log10(math.e) if x.dtype.is_complex else transcendental.log10(x)


@rule(aten.abs.default)
def absolute(op: Op, x: Value) -> Value:
    require(x.dtype is not hlo.pred, "its operand is boolean")
    return hlo.absolute(x)


@pointwise(aten.sign.default)
def sign(x: Value) -> Value:
    """Zero for NaN, unlike XLA's."""
    if x.dtype is hlo.pred:
        return x
    require(not x.dtype.is_complex, "its operand is complex")
    return hlo.convert(x > 0, x.dtype) - hlo.convert(x < 0, x.dtype)


@pointwise(aten.sgn.default)
def sgn(x: Value) -> Value:
    return hlo.elementwise("sign", x) if x.dtype.is_complex else sign(x)


@pointwise(aten.floor.default)
def floor(x: Value) -> Value:
    return hlo.floor(x) if x.dtype.is_float else x


@pointwise(aten.ceil.default)
def ceil(x: Value) -> Value:
    return hlo.ceil(x) if x.dtype.is_float else x


@pointwise(aten.trunc.default)
def trunc(x: Value) -> Value:
    return truncate(x) if x.dtype.is_float else x


@pointwise(aten.round.default)
def round_to_even(x: Value) -> Value:
    return hlo.elementwise("round_nearest_even", x) if x.dtype.is_float else x


@pointwise(aten.round.decimals, floats_only=True)
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    require(abs(decimals) < 300, "its power of ten overflows")
    scale = hlo.as_value(10.0 ** abs(decimals), x.dtype)
    if decimals < 0:
        return round_to_even(numerics.true_divide(x, scale)) * scale
    return numerics.true_divide(round_to_even(x * scale), scale)


@pointwise(aten.frac.default, floats_only=True)
def fraction(x: Value) -> Value:
    return x - truncate(x)


@pointwise(aten.exp2.default)
def exp2(x: Value) -> Value:
    return hlo.exp(x * math.log(2)) if x.dtype.is_complex else hlo.power(2, x)


@pointwise(aten.deg2rad.default, floats_only=True)
def to_radians(x: Value) -> Value:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg.default, floats_only=True)
def to_degrees(x: Value) -> Value:
    return x * (180 / math.pi)


pointwise(aten.logaddexp.default, floats_only=True)(numerics.log_add_exp)


@pointwise(aten.logaddexp2.default, floats_only=True)
def log_add_exp2(a: Value, b: Value) -> Value:
    return numerics.log_add_exp(a, b, base=2)
