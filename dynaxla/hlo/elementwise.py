"""Ops that treat elements separately. Operands broadcast; numbers take the values' type."""

from collections.abc import Callable, Collection

import numpy as np

from dynaxla.hlo import dtypes, graph, padding, shapes, static
from dynaxla.hlo.attributes import Attributes, Enum
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Operand, Value, emit
from dynaxla.ir.sizes import Size

_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def as_value(x: Operand, dtype: DType) -> Value:
    """A value, size or number as a value of `dtype`."""
    if isinstance(x, Value):
        return convert(x, dtype)
    if isinstance(x, Size):
        return padding.size_value(x, dtype)
    return static.constant(x, dtype)


def _same_type(*operands: Operand) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    typed = [x for x in values if not x.weak] or values
    if any(x.dtype is not typed[0].dtype for x in typed):
        raise TypeError(f"operands differ in type: {typed}")
    return [as_value(x, typed[0].dtype) for x in operands]


def _apply(
    name: str, operands: list[Value], dtype: DType, attributes: Attributes | None = None
) -> Value:
    if len(operands) > 1:
        operands = shapes.broadcast_all(*operands)
    if order := shapes.physical_order(operands):
        operands = [shapes.transpose(x, order) for x in operands]
    result = emit(name, operands, operands[0].shape, dtype, attributes)
    return shapes.untranspose(result, order) if order else result


def elementwise(name: str, *operands: Operand) -> Value:
    """Any StableHLO or CHLO op whose operands and result share one type."""
    values = _same_type(*operands)
    dtype = values[0].dtype
    return _apply(_ON_BOOLEANS.get(name, name) if dtype is dtypes.pred else name, values, dtype)


def _op(name: str) -> Callable[..., Value]:
    return lambda *operands: elementwise(name, *operands)


def _comparison(direction: str) -> Callable[[Operand, Operand], Value]:
    attributes = {"comparison_direction": Enum("comparison_direction", direction)}
    return lambda a, b: _apply("compare", _same_type(a, b), dtypes.pred, attributes)


add, subtract, multiply = _op("add"), _op("subtract"), _op("multiply")
divide, remainder = _op("divide"), _op("remainder")
"""Integers round toward zero, as in C. XLA may turn a float `divide` into a product."""
maximum, minimum, power, atan2 = _op("maximum"), _op("minimum"), _op("power"), _op("atan2")
exp, expm1 = _op("exponential"), _op("exponential_minus_one")
log, log1p = _op("log"), _op("log_plus_one")
sqrt, rsqrt, tanh, erf = _op("sqrt"), _op("rsqrt"), _op("tanh"), _op("chlo.erf")
sin, cos, floor, ceil = _op("sine"), _op("cosine"), _op("floor"), _op("ceil")
eq, ne, lt, le, gt, ge = map(_comparison, ("EQ", "NE", "LT", "LE", "GT", "GE"))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    choices = _same_type(a, b)
    return _apply("select", [condition, *choices], choices[0].dtype)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return ne(x, x)


def is_finite(x: Value) -> Value:
    return _apply("is_finite", [x], dtypes.pred)


def absolute(x: Value) -> Value:
    return x if x.dtype.kind in ("bool", "unsigned") else _apply("abs", [x], x.dtype.real)


def real(x: Value) -> Value:
    return _apply("real", [x], x.dtype.real) if x.dtype.is_complex else x


def imag(x: Value) -> Value:
    if not x.dtype.is_complex:
        return shapes.full(x.shape, 0, x.dtype)
    return _apply("imag", [x], x.dtype.real)


def make_complex(re: Operand, im: Operand) -> Value:
    parts = _same_type(re, im)
    return _apply("complex", parts, dtypes.c64 if parts[0].dtype is dtypes.f32 else dtypes.c128)


def conjugate(x: Value) -> Value:
    return make_complex(real(x), -imag(x)) if x.dtype.is_complex else x


def shift_right(x: Operand, amount: Operand) -> Value:
    values = _same_type(x, amount)
    kind = "arithmetic" if values[0].dtype.kind == "signed" else "logical"
    return elementwise(f"shift_right_{kind}", *values)


def convert(x: Value, dtype: DType) -> Value:
    """Convert as XLA does; a float beyond an integer type's range saturates."""
    if x.dtype is dtype:
        return x
    if dtype is dtypes.pred:
        return ne(x, 0)
    if x.dtype.is_complex and not dtype.is_complex:
        return convert(real(x), dtype)
    if dtype.is_complex and not x.dtype.is_complex:
        return make_complex(convert(x, dtype.real), 0)
    return _apply("convert", [x], dtype)


def fence(x: Value, after: Collection[str]) -> Value:
    """Hide from XLA's algebraic simplifier that `x` comes from one of the ops `after`.

    Rounding to a type's own precision does that and, unlike a barrier, lets loops fuse.
    """
    source = x.op.operands[0] if x.op.name == "transpose" else x
    if source.op.name not in after or x.dtype not in (dtypes.f32, dtypes.f64):
        return x
    exponent, mantissa = (8, 23) if x.dtype is dtypes.f32 else (11, 52)
    attributes = {"exponent_bits": np.int32(exponent), "mantissa_bits": np.int32(mantissa)}
    return _apply("reduce_precision", [x], x.dtype, attributes)


def widen(x: Value) -> Value:
    return convert(x, x.dtype.widened)


def bitcast(x: Value, dtype: DType) -> Value:
    """Reinterpret the bits. A narrower type adds a last axis; a wider one consumes it."""
    shape = x.shape
    if dtype.bits < x.dtype.bits:
        shape = (*shape, x.dtype.bits // dtype.bits)
    elif dtype.bits > x.dtype.bits:
        shape = shape[:-1]
    return emit("bitcast_convert", [x], shape, dtype)


graph.OPERATORS.update(
    {
        "+": add,
        "-": subtract,
        "*": multiply,
        "/": divide,
        "&": _op("and"),
        "|": _op("or"),
        "^": _op("xor"),
        "<<": _op("shift_left"),
        ">>": shift_right,
        "<": lt,
        "<=": le,
        ">": gt,
        ">=": ge,
        "neg": _op("negate"),
        "~": _op("not"),
    }
)
