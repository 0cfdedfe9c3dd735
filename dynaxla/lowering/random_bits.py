"""Random numbers as a function of a seed and each element's true index, never of the bucket."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.table import Op

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MANTISSA_BITS = {hlo.bf16: 8, hlo.f16: 11, hlo.f32: 24, hlo.f64: 53}


def _mix(z: Value) -> Value:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def bits(op: Op, shape: Sequence[Dim], stream: int | Value = 0) -> Value:
    """64 random bits for each element. An op that needs more takes further streams."""
    assert op.seed is not None
    state = hlo.convert(op.seed, hlo.u64) + hlo.as_value(stream, hlo.u64) * _GOLDEN_GAMMA
    state = hlo.broadcast_to(_mix(state), shape)
    step = hlo.as_value(_GOLDEN_GAMMA, hlo.u64)
    for axis in reversed(range(len(shape))):
        offsets = hlo.convert(hlo.iota([shape[axis]], 0), hlo.u64) * step
        state = state + hlo.broadcast_in_dim(offsets, shape, [axis])
        step = step * shape[axis]
    return _mix(state)


def uniform(op: Op, shape: Sequence[Dim], dtype: hlo.DType, stream: int | Value = 0) -> Value:
    """In [0, 1), on a grid that `dtype` holds exactly, so that nothing rounds up to 1."""
    precision = MANTISSA_BITS[dtype]
    whole = hlo.convert(
        bits(op, shape, stream) >> 64 - precision, hlo.i32 if precision < 32 else hlo.i64
    )
    return hlo.convert(whole, dtype.widened) * 2.0**-precision
