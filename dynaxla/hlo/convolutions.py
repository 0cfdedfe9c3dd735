"""Convolutions and Fourier transforms."""

from collections.abc import Sequence
from typing import Literal

from dynaxla.hlo import dtypes, padding
from dynaxla.hlo.attributes import ChannelsLast, Enum, int_pairs
from dynaxla.hlo.dots import match_axes, precision_config
from dynaxla.hlo.graph import Value, emit
from dynaxla.hlo.reductions import window_count
from dynaxla.ir.sizes import Dim


def convolution(
    x: Value,
    kernel: Value,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    input_dilations: Sequence[int],
    kernel_dilations: Sequence[int],
    feature_groups: int = 1,
    batch_groups: int = 1,
    exact: bool = True,
) -> Value:
    """Convolve ``[batch, *space, in]`` with ``[*window, in, out]`` to ``[batch, *space, out]``.

    Narrow floats give float32.
    """
    rank = x.ndim - 2
    space = range(1, rank + 1)
    if feature_groups == 1:
        x, kernel = match_axes(x, rank + 1, kernel, rank)
    else:
        _require_static(x.shape[-1], *kernel.shape[-2:])
    if batch_groups > 1:
        _require_static(x.shape[0], kernel.shape[-1])
    x = padding.mask(padding.compact(x, space), [*space, rank + 1], 0)
    kernel = padding.mask(kernel, [rank], 0)

    def counts(lengths: Sequence[Dim]) -> list[Dim]:
        dilated = [(n - 1) * step + 1 for n, step in zip(lengths, input_dilations, strict=True)]
        windows = map(int, kernel.shape[:rank])
        return list(map(window_count, dilated, windows, strides, pads, kernel_dilations))

    attributes = {
        "dimension_numbers": ChannelsLast(rank),
        "window_strides": tuple(strides),
        "padding": int_pairs(pads),
        "lhs_dilation": tuple(input_dilations),
        "rhs_dilation": tuple(kernel_dilations),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
        "precision_config": precision_config(exact),
    }
    batch = x.shape[0] if batch_groups == 1 else x.shape[0] // batch_groups
    shape = [batch, *counts(x.extent[1:-1]), kernel.shape[-1]]
    result = emit("convolution", [x, kernel], shape, x.dtype.widened, attributes)
    for axis, length in zip(space, counts(x.shape[1:-1]), strict=True):
        result = padding.fit(result, axis, length)
    return result


def _require_static(*dims: Dim) -> None:
    """Raise `NeedsExact` if any is symbolic."""
    for dim in dims:
        int(dim)


def fft(x: Value, kind: Literal["FFT", "IFFT", "RFFT", "IRFFT"], lengths: Sequence[int]) -> Value:
    """Transform the last one to three axes. `lengths` are those of the full signal."""
    _require_static(*x.shape[-len(lengths) :])
    shape, dtype = list(x.shape), x.dtype
    if kind == "RFFT":
        shape[-1], dtype = lengths[-1] // 2 + 1, dtypes.c64 if dtype is dtypes.f32 else dtypes.c128
    elif kind == "IRFFT":
        shape[-1], dtype = lengths[-1], dtype.real
    attributes = {"fft_type": Enum("fft_type", kind), "fft_length": tuple(lengths)}
    return emit("fft", [x], shape, dtype, attributes)
