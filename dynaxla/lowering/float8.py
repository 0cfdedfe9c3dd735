"""The float8 dtypes, which torch stores, moves and converts, but hardly computes in."""

import torch

from dynaxla import hlo
from dynaxla.compat.narrow_types import e4m3fn_saturates, e8m0fnu_rounds_denormals_to_nearest
from dynaxla.errors import require
from dynaxla.ir.plan import Node, TensorType

_HALF_OF_THE_MANTISSA = 1 << 22


def require_support(node: Node) -> None:
    """Leave the other ops to ATen, which mostly raises; tracing does not."""
    types = [var.type for var in (*node.reads(), *node.results)]
    dtypes = [type_.dtype for type_ in types if isinstance(type_, TensorType)]
    if any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes):
        require(node.traits.view or node.traits.takes_float8, "its rule does not take float8")
        require(not node.op.bind(node.args, node.kwargs).get("accumulate"), "it adds in float8")


def encode(x: hlo.Value, dtype: hlo.DType) -> hlo.Value:
    """Round float32 as torch does."""
    if dtype is hlo.f8e8m0fnu:
        return _nearest_power_of_two(x)
    if dtype is hlo.f8e4m3fn and e4m3fn_saturates():
        largest = torch.finfo(torch.float8_e4m3fn).max
        x = hlo.clamp(x, -largest, largest)
    return hlo.convert(x, dtype)


def _nearest_power_of_two(x: hlo.Value) -> hlo.Value:
    """torch ignores the sign and gives zero the lowest exponent, where XLA gives NaN for both."""
    bits = hlo.bitcast(x, hlo.u32)
    exponent = (bits >> 23) & 0xFF
    mantissa = bits & (2 * _HALF_OF_THE_MANTISSA - 1)
    half = _HALF_OF_THE_MANTISSA
    denormal_midpoint = half + half // 2 if e8m0fnu_rounds_denormals_to_nearest() else half + 1
    rounds_up = hlo.where(exponent > 0, mantissa >= half, mantissa >= denormal_midpoint)
    exponent = hlo.minimum(exponent + hlo.convert(rounds_up, hlo.u32), 0xFF)
    return hlo.bitcast(hlo.convert(exponent, hlo.u8), hlo.f8e8m0fnu)
