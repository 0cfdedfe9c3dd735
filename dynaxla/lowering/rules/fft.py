"""Fourier transforms, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Literal

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.table import Op, rule

Kind = Literal["FFT", "IFFT", "RFFT", "IRFFT"]


def _transform(x: Value, axes: Sequence[int], kind: Kind, length: Dim | None = None) -> Value:
    require(x.dtype.real.bits >= 32, "XLA has no transform in half precision")
    for axis in axes:
        points = int(x.shape[axis] if length is None else length)
        x = hlo.move_axis(hlo.fft(hlo.move_axis(x, axis, -1), kind, [points]), -1, axis)
    return x


def _normalized(y: Value, lengths: Sequence[Dim], normalization: int, inverse: bool) -> Value:
    """Mode 0, 1 or 2 divides by n to half that power. XLA's inverse has divided by n already."""
    scale = math.prod(map(int, lengths)) ** (inverse - normalization / 2)
    if scale == 1:
        return y
    if y.dtype.is_complex:
        return hlo.make_complex(hlo.real(y) * scale, hlo.imag(y) * scale)
    return y * scale


@rule(aten._fft_c2c.default)
def complex_to_complex(
    op: Op, x: Value, dims: Sequence[int], normalization: int, forward: bool
) -> Value:
    y = _transform(x, [int(dim) for dim in dims], "FFT" if forward else "IFFT")
    return _normalized(y, [x.shape[dim] for dim in dims], normalization, not forward)


@rule(aten._fft_r2c.default)
def real_to_complex(
    op: Op, x: Value, dims: Sequence[int], normalization: int, one_sided: bool
) -> Value:
    if not one_sided:
        return complex_to_complex(op, hlo.convert(x, op.dtype), dims, normalization, True)
    y = _transform(_transform(x, dims[-1:], "RFFT"), dims[:-1], "FFT")
    return _normalized(y, [x.shape[dim] for dim in dims], normalization, False)


@rule(aten._fft_c2r.default)
def complex_to_real(
    op: Op, x: Value, dims: Sequence[int], normalization: int, length: Dim
) -> Value:
    require(x.shape[dims[-1]] >= length // 2 + 1, "it has too few frequencies")
    x = hlo.narrow(x, dims[-1], 0, length // 2 + 1)
    y = _transform(_transform(x, dims[:-1], "IFFT"), dims[-1:], "IRFFT", length)
    return _normalized(y, [op.shape[dim] for dim in dims], normalization, True)
