"""The quantized_decomposed ops, which PT2E and torchao's QAT put into a model.

Eager runs each as a few ATen ops. One rounding more or less would move a value by a whole step, so
these rules take the same steps, in the same dtypes, with the rules of those ops. The ops are named
by strings because torch defines them only on demand.
"""

import dataclasses
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Operand, Value
from dynaxla.hlo.shapes import broadcast_shape
from dynaxla.ir import sizes
from dynaxla.lowering import promotion
from dynaxla.lowering.arguments import aten, flat
from dynaxla.lowering.promotion import cast, literal
from dynaxla.lowering.table import Op, rule

_QUANTIZED_DTYPES = (
    *(torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32),
    *(torch.float8_e5m2, torch.float8_e4m3fn),
)
_ADD, _SUB, _MUL, _DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor


def _named(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}.{overload}" for overload in overloads or ["default"]]


def _step(op: Op, pointwise: Any, *operands: Operand) -> Value:
    """A pointwise ATen op, with its promotion and its rounding."""
    dtype = promotion.common(*operands)
    shape = broadcast_shape([x for x in operands if isinstance(x, Value)])
    result = dataclasses.replace(op.result, dtype=dtype, shape=shape, strides=None)
    return cast(op.lower_as(pointwise, operands, {}, result), dtype)


def _rounded(op: Op, x: Value) -> Value:
    return _step(op, aten.round.default, x)


def _inverse(op: Op, scales: Value) -> Value:
    require(scales.dtype.is_float, "its scales are not floats")
    return _step(op, aten.reciprocal.default, scales)


def _clamped(x: Value, low: Operand, high: Operand) -> Value:
    return hlo.clamp(x, cast(low, x.dtype), cast(high, x.dtype))


def _item(x: Operand) -> Operand:
    return hlo.reshape(x, []) if isinstance(x, Value) else x


def _require_quantized(dtype: torch.dtype) -> None:
    require(dtype in _QUANTIZED_DTYPES, f"it cannot quantize to {dtype}")


def _check_range(low: Operand, high: Operand, dtype: torch.dtype) -> None:
    _require_quantized(dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if literal(low) is None or literal(high) is None:
        fits = (cast(low, hlo.f64) >= limits.min) & (cast(high, hlo.f64) <= limits.max)
        hlo.check(fits, "the quantized range is out of bounds for its dtype", AssertionError)
    else:
        require(limits.min <= literal(low) and literal(high) <= limits.max, "its range overflows")


@rule(*_named("quantize_per_tensor", "default", "tensor", "tensor2"))
def quantize_per_tensor(
    op: Op, x: Value, scale: Operand, zero: Operand, low: Operand, high: Operand, dtype: torch.dtype
) -> Value:
    scale, zero, low, high = map(_item, (scale, zero, low, high))
    _check_range(low, high, dtype)
    if literal(scale) is None:
        hlo.check(hlo.ne(cast(scale, hlo.f64), 0), "float division by zero", ZeroDivisionError)
    else:
        require(literal(scale), "its scale is zero")
    inverse = cast(_inverse(op, cast(scale, hlo.f64)), hlo.f32)
    steps = _rounded(op, _step(op, _MUL, hlo.widen(x), inverse))
    return _clamped(steps + cast(zero, hlo.f32), low, high)


@rule(*_named("dequantize_per_tensor", "default", "tensor", "tensor2"))
def dequantize_per_tensor(
    op: Op, x: Value, scale: Operand, zero: Operand, *limits: Any, out_dtype: torch.dtype | None
) -> Value:
    _require_quantized(dtype := limits[-1])
    require(promotion.TORCH_TYPES[x.dtype] is dtype, "its input has another dtype than it states")
    require(op.dtype.is_float, "its result is not of floats")
    steps = _step(op, _SUB, cast(x, op.dtype), cast(_item(zero), op.dtype))
    return _step(op, _MUL, hlo.widen(steps), cast(_item(scale), op.dtype.widened))


def _per_channel(vector: Value, x: Value, axis: int) -> Value:
    shape = hlo.replaced([1] * x.ndim, axis, vector.numel)
    require(vector.numel == x.shape[axis] or vector.numel == 1, "its scales do not fit its axis")
    return hlo.reshape(vector, shape)


def _dequantized(op: Op, x: Value, scales: Value, zeros: Value | None) -> Value:
    require(x.dtype.is_integer or x.dtype.bits > 8, "its input is float8")
    return _step(op, _MUL, x if zeros is None else _step(op, _SUB, x, zeros), scales)


@rule(*_named("quantize_per_channel"))
def quantize_per_channel(
    op: Op, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, dtype: Any
) -> Value:
    scales, zeros = (_per_channel(vector, x, axis) for vector in (scales, zeros))
    steps = _rounded(op, _step(op, _MUL, hlo.widen(x), _inverse(op, scales)))
    return _clamped(_step(op, _ADD, steps, zeros), low, high)


@rule(*_named("dequantize_per_channel"))
def dequantize_per_channel(
    op: Op, x: Value, scales: Value, zeros: Value | None, axis: int, *limits: Any, out_dtype: Any
) -> Value:
    zeros = None if zeros is None else _per_channel(zeros, x, axis)
    return _dequantized(op, x, _per_channel(scales, x, axis), zeros)


def _quantized(op: Op, x: Value, scales: Value, zeros: Value, low: int, high: int) -> Value:
    """Unlike the ops above, those by token and by group round after adding the zero point."""
    steps = _step(op, _ADD, _step(op, _MUL, x, _inverse(op, scales)), zeros)
    return _clamped(_rounded(op, steps), low, high)


def _require_per_token(x: Value, *parameters: Value) -> None:
    tokens = (*x.shape[:-1], 1)
    require(all(p.shape == tokens for p in parameters), "its scales are not one for each token")


@rule(*_named("quantize_per_token"))
def quantize_per_token(
    op: Op, x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: torch.dtype
) -> Value:
    _require_per_token(x, scales, zeros)
    return _quantized(op, x, scales, zeros, low, high)


@rule(*_named("dequantize_per_token"))
def dequantize_per_token(op: Op, x: Value, scales: Value, zeros: Value, *limits: Any) -> Value:
    _require_per_token(x, scales, zeros)
    return _dequantized(op, x, scales, zeros)


def _in_groups(x: Value, group_size: int, *parameters: Value) -> list[Value]:
    """The matrix as [rows, groups, group], and each parameter as [rows, groups, 1]."""
    rows, columns = x.shape[0], int(x.shape[1])
    size = min(int(group_size), columns)
    require(size, "it has no columns")
    grouped = [hlo.reshape(x, [rows, columns // size, size])]
    for parameter in parameters:
        is_shared = sizes.same(parameter.numel, 1)
        require(is_shared or parameter.numel == rows * (columns // size), "its scales do not fit")
        grouped.append(hlo.reshape(parameter, [1] if is_shared else [rows, columns // size, 1]))
    return grouped


@rule(*_named("quantize_per_channel_group"))
def quantize_per_channel_group(
    op: Op, x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: Any, group_size: int
) -> Value:
    hlo.check(~hlo.is_nan(x), "to_quant must not contain NaNs", AssertionError)
    x, scales, zeros = _in_groups(x, group_size, scales, zeros)
    return hlo.reshape(_quantized(op, x, scales, zeros, low, high), op.shape)


@rule(*_named("dequantize_per_channel_group"))
def dequantize_per_channel_group(
    op: Op, x: Value, scales: Value, zeros: Value | None, *settings: Any
) -> Value:
    _low, _high, _dtype, group_size, _output_dtype = settings
    x, scales, *given = _in_groups(x, group_size, scales, *([] if zeros is None else [zeros]))
    return hlo.reshape(_dequantized(op, x, scales, given[0] if given else None), op.shape)


def _range_around_zero(x: Value, axis: int) -> tuple[Value, Value]:
    lowest, highest = hlo.reduce_min(x, [axis], True), hlo.reduce_max(x, [axis], True)
    return hlo.minimum(lowest, 0), hlo.maximum(highest, 0)


def _tensor_range(x: Value, low: int, high: int, dtype: torch.dtype) -> tuple[Value, Value]:
    _require_quantized(dtype)
    is_valid = x.dtype.widened is hlo.f32 and low <= 0 <= high and low < high and x.numel > 0
    require(is_valid, "its input or its range is invalid")
    return _range_around_zero(flat(x), 0)


def _scale(op: Op, span: Value, steps: float, least: Operand) -> Value:
    return hlo.maximum(hlo.widen(_step(op, _DIV, span, steps)), cast(least, span.dtype.widened))


@rule(*_named("choose_qparams", "tensor"))
def choose_parameters(
    op: Op, x: Value, low: int, high: int, eps: float, dtype: torch.dtype
) -> list[Value]:
    lowest, highest = _tensor_range(x, low, high, dtype)
    scale = _scale(op, _step(op, _SUB, highest, lowest), float(high - low), eps)
    zero = low - cast(_rounded(op, _step(op, _DIV, lowest, scale)), hlo.i32)
    return [scale, _clamped(zero, low, high)]


@rule(*_named("choose_qparams_symmetric", "tensor"))
def choose_symmetric_parameters(
    op: Op, x: Value, low: int, high: int, eps: float, dtype: torch.dtype
) -> list[Value]:
    lowest, highest = _tensor_range(x, low, high, dtype)
    scale = _scale(op, hlo.maximum(-lowest, highest), float(high - low) / 2, eps)
    return [scale, hlo.full([1], 128 if dtype is torch.uint8 else 0, hlo.i64)]


@rule(*_named("choose_qparams_per_token_asymmetric"))
def choose_asymmetric_token_parameters(op: Op, x: Value, dtype: torch.dtype) -> list[Value]:
    require(x.dtype.is_float, "its input is not of floats")
    low, high = -128, 127
    lowest, highest = _range_around_zero(x, x.ndim - 1)
    scale = _step(op, _DIV, _step(op, _SUB, highest, lowest), float(high - low))
    scale = hlo.maximum(scale, torch.finfo(torch.float32).eps)
    below, above = (_step(op, _DIV, end, scale) for end in (lowest, highest))
    error = _step(op, _ADD, _step(op, _ADD, below, low), _step(op, _ADD, above, high))
    zero = hlo.where(error > 0, _step(op, _ADD, -below, low), _step(op, _ADD, -above, high))
    return [scale, _rounded(op, _clamped(zero, low, high))]


@rule(*_named("convert_element_type", "no_fuse"))
def convert(op: Op, x: Value, dtype: torch.dtype) -> Value:
    return cast(x, op.dtype)
