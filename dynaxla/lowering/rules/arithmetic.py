"""Pointwise arithmetic."""

import functools
import math
from collections.abc import Callable

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.hlo.rewriting import MOVES, behind
from dynaxla.ir import sizes
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import anywhere, bits_of, opaque, true_divide
from dynaxla.lowering.promotion import Rounding, literal, rounded
from dynaxla.lowering.table import Op, pointwise, rule


def _scaled(x: Value, factor: Value) -> Value:
    return x if literal(factor) == 1 else opaque(x * factor)


def _is_zero(x: Value, sign: int) -> bool:
    """Whether it is known to be the float zero of that sign."""
    known = literal(behind(x, (*MOVES, "convert"))) if x.dtype.is_float else None
    return known is not None and known == 0 and math.copysign(1, known.real) == sign


def _unsigned_zeros(x: Value) -> Value:
    """What adding zero does. XLA would drop that sum, and leave -0.0 as it is."""
    return hlo.where(hlo.eq(bits_of(x), -(2 ** (x.dtype.bits - 1))), 0, x)


def _add(a: Value, b: Value) -> Value:
    return _unsigned_zeros(a + b) if _is_zero(a, 1) or _is_zero(b, 1) else a + b


def _subtract(a: Value, b: Value) -> Value:
    return _unsigned_zeros(a - b) if _is_zero(b, -1) else a - b


@pointwise(aten.add.Tensor, aten.add.Scalar)
def add(a: Value, b: Value, alpha: Value) -> Value:
    return _add(a, _scaled(b, alpha))


@pointwise(aten.sub.Tensor, aten.sub.Scalar)
def subtract(a: Value, b: Value, alpha: Value) -> Value:
    return _subtract(a, _scaled(b, alpha))


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar)
def subtract_from(a: Value, b: Value, alpha: Value) -> Value:
    return subtract(b, a, alpha)


@pointwise(aten.mul.Tensor, aten.mul.Scalar)
def multiply(a: Value, b: Value) -> Value:
    return a * b


@pointwise(aten.neg.default)
def negate(x: Value) -> Value:
    require(x.dtype is not hlo.pred, "its operand is boolean")
    return -x


@pointwise(aten.reciprocal.default)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(aten.addcmul.default)
def add_product(x: Value, a: Value, b: Value, *, value: Value) -> Value:
    return x + _scaled(a, value) * b


@pointwise("prims.fma.default")
def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Dynamo's spelling of ``add_(alpha=)`` and ``addcmul_(value=)`` with a tensor for a factor."""
    return a * b + c


@pointwise(aten.addcdiv.default)
def add_quotient(x: Value, a: Value, b: Value, *, value: Value) -> Value:
    return x + true_divide(_scaled(a, value), b)


@pointwise(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    span = end - start
    return hlo.where(hlo.absolute(weight) < 0.5, start + weight * span, end - span * (1 - weight))


def _check_divisor(a: Value, b: Value) -> None:
    require(b.dtype is not hlo.pred, "its operands are boolean")
    if b.dtype.is_integer and not literal(b):
        hlo.check(hlo.broadcast_all(a, hlo.ne(b, 0))[1], "ZeroDivisionError")


@hlo.overridable
def truncated_remainder(a: Value, b: Value) -> Value:
    return hlo.remainder(a, b)


@pointwise(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(a: Value, b: Value) -> Value:
    require(not a.dtype.is_complex, "its operands are complex")
    _check_divisor(a, b)
    return truncated_remainder(a, b)


def _crosses_zero(rest: Value, divisor: Value) -> Value:
    return hlo.ne(rest, 0) & hlo.ne(rest < 0, divisor < 0)


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return hlo.where(_crosses_zero(rest, b), rest + b, rest)


def floor_divide(a: Value, b: Value, rounded: Callable[[Value], Value] = lambda x: x) -> Value:
    rest = fmod(a, b)
    step = hlo.convert(_crosses_zero(rest, b), a.dtype)
    if a.dtype.is_integer:
        return a / b - step
    plain, near = true_divide(a, b), rounded(rounded(true_divide(rounded(a - rest), b)) - step)
    whole = hlo.where(near - hlo.floor(near) > 0.5, hlo.ceil(near), hlo.floor(near))
    return hlo.where(hlo.eq(b, 0), plain, hlo.where(hlo.eq(whole, 0), plain * 0, whole))


def truncate(x: Value) -> Value:
    return hlo.where(x < 0, hlo.ceil(x), hlo.floor(x))


@pointwise(aten.true_divide.Tensor, aten.true_divide.Scalar)
@pointwise(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Value, b: Value, *, rounded: Rounding, rounding_mode: str | None = None) -> Value:
    # Eager rounds each step to half precision, unless it divides by one number.
    step = (lambda x: x) if sizes.same(b.numel, 1) else rounded
    if rounding_mode == "floor":
        return floor_divide(a, b, step)
    _check_divisor(a, b)
    quotient = true_divide(a, b)
    return truncate(step(quotient)) if rounding_mode and a.dtype.is_float else quotient


@pointwise(aten.floor_divide.default, aten.floor_divide.Scalar)
def divide_and_floor(a: Value, b: Value, *, rounded: Rounding) -> Value:
    return divide(a, b, rounded=rounded, rounding_mode="floor")


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring, for XLA's own is wrong from exponent 64 on."""
    known = literal(exponent)
    bits = base.dtype.bits if known is None else max(known, 1).bit_length()
    result, square = hlo.as_value(1, base.dtype), base
    for bit in range(bits):
        result = hlo.where(hlo.eq((exponent >> bit) & 1, 1), result * square, result)
        square = square * square
    if base.dtype.kind == "unsigned":
        return result
    unit = hlo.where(hlo.eq(exponent & 1, 1), base, 1)
    inverse = hlo.where(hlo.eq(base, 1) | hlo.eq(base, -1), unit, 0)
    return hlo.where(exponent < 0, inverse, result)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Value, exponent: Value) -> Value:
    if base.dtype is hlo.pred:
        return base | ~exponent
    return _integer_power(base, exponent) if base.dtype.is_integer else hlo.power(base, exponent)


@hlo.overridable
def reciprocal_root(x: Value) -> Value:
    return hlo.rsqrt(x)


@pointwise(aten.pow.Tensor_Scalar)
def power_of_number(base: Value, exponent: Value) -> Value:
    known = literal(exponent)
    if base.dtype.is_integer and (known is None or known < 0):
        hlo.check(exponent >= 0, "Integers to negative integer powers are not allowed.")
    if base.dtype.is_float or base.dtype.is_complex:
        if known in (2, 3):
            return base * base * base if known == 3 else base * base
        if known in (-1, -2):
            return 1 / base if known == -1 else 1 / (base * base)
        if known in (0.5, -0.5):
            return hlo.sqrt(base) if known == 0.5 else reciprocal_root(base)
    return power(base, exponent)


@pointwise(aten.gcd.default)
def gcd(a: Value, b: Value) -> Value:
    require(a.dtype.is_integer, "its operands are not integers")

    def step(a: Value, b: Value) -> list[Value]:
        is_done = hlo.eq(b, 0)
        return [hlo.where(is_done, a, b), hlo.where(is_done, 0, hlo.remainder(a, b))]

    start = hlo.broadcast_all(hlo.absolute(a), hlo.absolute(b))
    return hlo.loop(start, lambda a, b: anywhere(hlo.ne(b, 0)), step)[0]


@pointwise(aten.lcm.default)
def lcm(a: Value, b: Value) -> Value:
    divisor = gcd(a, b)
    return hlo.where(hlo.eq(divisor, 0), 0, hlo.absolute(a / divisor * b))


@rule(aten.addr.default)
def add_outer_product(
    op: Op, x: Value, a: Value, b: Value, *, beta: hlo.Operand, alpha: hlo.Operand
) -> Value:
    step = functools.partial(rounded, dtype=op.dtype)
    x, a, b, beta, alpha = map(step, (x, a, b, beta, alpha))
    # With beta = 0 the matrix is ignored, even if it is NaN.
    return hlo.where(hlo.eq(beta, 0), 0, step(beta * x)) + step(
        step(alpha * hlo.unsqueeze(a, 1)) * b
    )


@rule(aten.linalg_cross.default)
def cross_product(op: Op, a: Value, b: Value, *, dim: int) -> Value:
    require(a.dtype is b.dtype is not hlo.pred, "its operands are boolean, or of two dtypes")
    axis = dim % a.ndim
    u, v = ([hlo.narrow(hlo.widen(x), axis, i, 1) for i in range(3)] for x in (a, b))
    return hlo.concatenate([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis)
