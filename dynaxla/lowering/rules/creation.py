"""New tensors, copies and casts."""

import math
from typing import Any

import numpy as np

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Operand, Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten, prims
from dynaxla.lowering.context import settings
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.promotion import cast, fill_value
from dynaxla.lowering.table import Op, rule

# A scalar there may accompany the tensors of any device.
_HOST = "cpu"


def _filled(op: Op, value: Operand) -> Value:
    return hlo.broadcast_to(fill_value(value, op.dtype), op.shape)


@rule(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def zeros(op: Op, *arguments: Any) -> Value:
    return _filled(op, 0)


@rule(aten.empty.memory_format, aten.empty_like, aten.new_empty, aten.empty_permuted)
@rule(aten.empty_strided, aten.new_empty_strided)
def uninitialized(op: Op, *arguments: Any) -> Value:
    if not settings().fills_uninitialized:
        return _filled(op, 0)
    if op.dtype.is_complex:
        return _filled(op, complex(math.nan, math.nan))
    return _filled(op, math.nan if op.dtype.is_float else op.dtype.highest)


@rule(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(op: Op, *arguments: Any) -> Value:
    return _filled(op, 1)


@rule(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def full(op: Op, *arguments: Any) -> Value:
    return _filled(op, arguments[-1])


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(op: Op, *limits: Operand) -> Value:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    dtype = hlo.f64 if op.dtype.is_float else hlo.i64
    return hlo.iota(op.shape, 0, dtype) * cast(step, dtype) + cast(start, dtype)


@rule(prims.iota)
def iota(op: Op, length: int, *, start: int, step: int, requires_grad: bool) -> Value:
    return hlo.iota(op.shape, 0) * step + start


@rule(aten.clone, aten.lift_fresh_copy, aten._to_copy, prims.convert_element_type)
def convert(op: Op, x: Value, *dtype: Any) -> Value:
    devices = {
        operand.device
        for operand in op.operands
        if operand and (operand.shape or operand.device != _HOST)
    }
    require(devices <= {op.result.device}, "it changes the device")
    return cast(x, op.dtype)


@rule(aten.copy.default)
def copy(op: Op, target: Value, source: Value, non_blocking: bool) -> Value:
    return _filled(op, source)


@rule(aten.tril)
def lower_triangle(op: Op, x: Value, diagonal: int) -> Value:
    return hlo.where(hlo.iota(x.shape, -1) - hlo.iota(x.shape, -2) <= diagonal, x, 0)


@rule(aten.triu)
def upper_triangle(op: Op, x: Value, diagonal: int) -> Value:
    return hlo.where(hlo.iota(x.shape, -1) - hlo.iota(x.shape, -2) >= diagonal, x, 0)


@rule(aten.tril_indices.default)
def lower_triangle_indices(op: Op, rows: int, columns: int, diagonal: int) -> Value:
    return hlo.constant(np.stack(np.tril_indices(int(rows), int(diagonal), int(columns))), op.dtype)


@rule(aten.triu_indices.default)
def upper_triangle_indices(op: Op, rows: int, columns: int, diagonal: int) -> Value:
    return hlo.constant(np.stack(np.triu_indices(int(rows), int(diagonal), int(columns))), op.dtype)


@rule(aten.eye.default, aten.eye.m)
def identity_matrix(op: Op, *lengths: Dim) -> Value:
    return hlo.eq(hlo.iota(op.shape, 0), hlo.iota(op.shape, 1))


def _evenly_spaced(start: Operand, end: Operand, steps: Dim, dtype: hlo.DType) -> Value:
    """As in torch, each half counts from its own end, so that both ends are exact."""
    start, end = cast(start, dtype), cast(end, dtype)
    index = hlo.iota([steps], 0)
    step = true_divide(end - start, cast(hlo.maximum(hlo.as_value(steps - 1, hlo.i64), 1), dtype))
    is_early = (index < steps // 2) | hlo.eq(index, 0)
    return hlo.where(
        is_early, start + step * cast(index, dtype), end - step * cast(steps - 1 - index, dtype)
    )


@rule(aten.linspace)
def linspace(op: Op, start: Operand, end: Operand, steps: Dim) -> Value:
    require(op.dtype is not hlo.pred, "its result is boolean")
    start, end = fill_value(start, op.dtype), fill_value(end, op.dtype)
    return _evenly_spaced(start, end, steps, hlo.f64 if op.dtype.is_integer else op.dtype.widened)


@rule(aten.logspace)
def logspace(op: Op, start: Operand, end: Operand, steps: Dim, base: float) -> Value:
    require(op.dtype.is_float, "its result is not of real floats")
    start, end = fill_value(start, op.dtype), fill_value(end, op.dtype)
    return hlo.power(base, _evenly_spaced(start, end, steps, hlo.f64))
