"""torch's dtypes, casts and type promotion, in the builder's terms."""

import math
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.ir.sizes import Size
from dynaxla.lowering import float8
from dynaxla.lowering.context import settings

HLO_TYPES = {
    torch.bool: hlo.pred,
    torch.int8: hlo.i8,
    torch.int16: hlo.i16,
    torch.int32: hlo.i32,
    torch.int64: hlo.i64,
    torch.uint8: hlo.u8,
    torch.uint16: hlo.u16,
    torch.uint32: hlo.u32,
    torch.uint64: hlo.u64,
    torch.float8_e4m3fn: hlo.f8e4m3fn,
    torch.float8_e4m3fnuz: hlo.f8e4m3fnuz,
    torch.float8_e5m2: hlo.f8e5m2,
    torch.float8_e5m2fnuz: hlo.f8e5m2fnuz,
    torch.float8_e8m0fnu: hlo.f8e8m0fnu,
    torch.bfloat16: hlo.bf16,
    torch.float16: hlo.f16,
    torch.float32: hlo.f32,
    torch.float64: hlo.f64,
    torch.complex64: hlo.c64,
    torch.complex128: hlo.c128,
}
TORCH_TYPES = {dtype: torch_dtype for torch_dtype, dtype in HLO_TYPES.items()}
NUMBER_TYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
"""How a Python number is passed when it is an operand."""
Rounding = Callable[[hlo.Operand], hlo.Value]

_CATEGORY = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2, "complex": 3}


def cast(x: hlo.Operand, dtype: hlo.DType) -> hlo.Value:
    """Convert as torch does."""
    if not isinstance(x, hlo.Value) and dtype.is_float8:
        x = cast(x, hlo.f32)
    if not isinstance(x, hlo.Value):
        return hlo.as_value(x.real if isinstance(x, complex) and dtype.kind in _REAL else x, dtype)
    if x.weak:
        x = x.labelled(x.shape)
    if x.dtype is not dtype and (x.dtype.is_float8 or dtype.is_float8):
        wide = hlo.convert(x, hlo.f32)
        return float8.encode(wide, dtype) if dtype.is_float8 else cast(wide, dtype)
    if dtype.is_integer and (x.dtype.is_float or x.dtype.is_complex):
        return _truncate(hlo.widen(hlo.real(x)), dtype)
    if x.dtype is hlo.pred and dtype.is_float:
        # XLA would turn a product with a converted mask into a selection, and NaN * 0 into 0.
        return hlo.where(x, hlo.as_value(1, dtype), 0)
    if x.dtype is not dtype and dtype.widened is not dtype:
        x = hlo.convert(x, hlo.f32)
    return hlo.convert(x, dtype)


_REAL = ("float", "signed", "unsigned")


def require_in_range(x: hlo.Operand, dtype: hlo.DType) -> None:
    """Leave to ATen a constant Scalar that overflows. `ir.integer_limits` covers changing ones."""
    if isinstance(x, int | float | complex) and dtype.kind in _REAL:
        require(not x.imag, "its value is complex")
        if dtype.is_float:
            fits = not torch.finfo(TORCH_TYPES[dtype]).max < abs(x) < math.inf
        else:
            # torch lets a negative int wrap into an unsigned dtype.
            wraps = dtype.kind == "unsigned" and isinstance(x, int)
            fits = (-dtype.highest if wraps else dtype.lowest) <= x.real <= dtype.highest
        require(fits, "its value overflows the dtype")


def fill_value(x: hlo.Operand, dtype: hlo.DType) -> hlo.Value:
    """`cast` for a Scalar that torch refuses if it overflows."""
    require_in_range(x, dtype)
    return cast(x, dtype)


def _truncate(x: hlo.Value, dtype: hlo.DType) -> hlo.Value:
    """XLA saturates. torch narrows by wrapping, and on x86 has the lowest integer for the rest."""
    if dtype is hlo.u64:
        return hlo.convert(x, dtype)
    wide = hlo.i64 if dtype.bits == 64 or dtype.kind == "unsigned" else hlo.i32
    fits = hlo.absolute(x) < -float(wide.lowest)
    return hlo.convert(hlo.where(fits, hlo.convert(x, wide), wide.lowest), dtype)


def rounded(x: hlo.Operand, dtype: hlo.DType) -> hlo.Value:
    """Rounded to `dtype`, and then in float32 if that is a half-precision type."""
    # Small multiples of a half are exact in every dtype, and must stay known to `literal`.
    is_exact = isinstance(x, int | float) and abs(x) <= 128 and x % 0.5 == 0
    return cast(x if is_exact else cast(x, dtype), dtype.widened)


def _rank_and_type(x: hlo.Operand) -> tuple[int, torch.dtype]:
    """Tensors with axes outrank 0-d tensors, which outrank Python numbers."""
    if isinstance(x, hlo.Value) and not x.weak:
        return (2 if x.ndim else 1), TORCH_TYPES[x.dtype]
    if isinstance(x, hlo.Value):
        return 0, settings().default_dtype if x.dtype.is_float else TORCH_TYPES[x.dtype]
    if isinstance(x, float | complex):
        default = settings().default_dtype
        return 0, default if isinstance(x, float) else default.to_complex()
    return 0, torch.int64 if isinstance(x, Size) else NUMBER_TYPES[type(x)]


def common(*operands: hlo.Operand) -> hlo.DType:
    """What `torch.result_type` gives for these operands."""
    by_rank: dict[int, torch.dtype] = {}
    for rank, dtype in map(_rank_and_type, operands):
        by_rank[rank] = torch.promote_types(by_rank.get(rank, dtype), dtype)
    result, *lesser = (by_rank[rank] for rank in sorted(by_rank, reverse=True))
    for dtype in lesser:
        if dtype.is_complex and result.is_floating_point:
            result = torch.promote_types(result, torch.complex64)
        elif _CATEGORY[HLO_TYPES[dtype].kind] > _CATEGORY[HLO_TYPES[result].kind]:
            result = torch.promote_types(result, dtype)
    return HLO_TYPES[result]


def literal(x: Any) -> Any:
    """The Python number that `x` is known to be while lowering, or None."""
    if isinstance(x, hlo.Value):
        is_known = x.op.name == "constant" and x.ndim == 0
        return x.op.attributes["value"].item() if is_known else None
    return None if isinstance(x, Size) else x
