"""A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for four outputs, in place of 36.

It is only a candidate under ``max-autotune``. An output gets the rounding error of its whole tile,
even of inputs that meet zeros in the kernel, so a masked convolution leaks. It also subtracts
neighbours, which turns an infinity into NaN: a result that is not finite is computed again,
directly.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.dots import Equation
from dynaxla.lowering.convolving import cropped, kernel_first
from dynaxla.lowering.storing import stored
from dynaxla.lowering.windows import Window
from dynaxla.targets.cpu.loops import in_loop, replaced_if
from dynaxla.targets.cpu.products import library_dot

_OF_INPUTS = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_OF_KERNEL = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
# Tiles and their products take four times an image's room, so they are made in parts.
_BYTES_AT_ONCE = 8 * 2**20


def applies(window: Window, groups: int) -> bool:
    is_dense = {*window.stride, *window.dilation} == {1}
    return groups == 1 and is_dense and list(window.kernel) == [3, 3]


def _mixed(factors: np.ndarray, x: Value, axis: int, count: int, step: int) -> Value:
    """Along a new first axis, each row of `factors` times the neighbours in `axis`."""
    terms = []
    for offset, column in enumerate(factors.T):
        part = hlo.unsqueeze(hlo.narrow(x, axis, offset, count, step), 0)
        terms.append(
            part * hlo.broadcast_in_dim(hlo.constant(column, x.dtype), [4, *part.shape[1:]], [0])
        )
    return sum(terms[1:], terms[0])


def _transformed_kernel(weight: Value) -> Value:
    [taps] = hlo.barrier(stored(kernel_first(weight)))
    both = _mixed(_OF_KERNEL, _mixed(_OF_KERNEL, taps, 1, 1, 1), 1, 1, 1)
    return hlo.reshape(stored(both), [16, *taps.extent[2:]])


def _outputs(products: Value) -> Value:
    """From [4, 4, rows, columns, channels] to [rows, 2, columns, 2, channels].

    Along each axis, the first output is m1 + m2 + m0, and the second m1 - m2 - m3.
    """
    _, _, rows, columns, channels = products.extent
    shape, sign = [rows, 2, columns, 2, channels], hlo.constant([1, -1], products.dtype)

    def combined(x: Value, axis: int, sign_axis: int, finish: Callable[[Value], Value]) -> Value:
        inner, next_, outer = (
            finish(hlo.narrow(x, axis, *span)) for span in ((1, 1), (2, 1), (0, 2, 3))
        )
        return inner + hlo.broadcast_in_dim(sign, shape, [sign_axis]) * (next_ + outer)

    def across(x: Value) -> Value:
        return combined(x, 1, 3, lambda part: hlo.transpose(part, [2, 0, 3, 1, 4]))

    return combined(products, 0, 1, across)


def _convolve_padded(x: Value, kernel: Value) -> Value:
    batch, height, width, channels = x.extent
    rows, columns, outputs = height // 2 - 1, width // 2 - 1, kernel.extent[2]
    [across] = hlo.barrier(_mixed(_OF_INPUTS, x, 2, columns, 2))
    [tiles] = hlo.barrier(_mixed(_OF_INPUTS, across, 2, rows, 2))
    tiles = hlo.reshape(tiles, [16, batch * rows * columns, channels])
    products = library_dot(Equation("bik", "bkj", "bij"), x.dtype, x.dtype, tiles, kernel)
    [products] = hlo.barrier(hlo.reshape(products, [4, 4, batch * rows, columns, outputs]))
    return hlo.reshape(stored(_outputs(products)), [batch, 2 * rows, 2 * columns, outputs])


def _longest_part(length: int, bytes_in_all: int) -> int:
    most = length * _BYTES_AT_ONCE // bytes_in_all
    return max((part for part in range(1, min(most, length) + 1) if length % part == 0), default=1)


def _in_parts(x: Value, weight: Value) -> Value:
    kernel, batch, rows = _transformed_kernel(weight), x.extent[0], x.extent[1] // 2 - 1
    size = 4 * math.prod(x.extent[:3]) * sum(weight.extent[:2]) * x.dtype.bits // 8
    if size <= _BYTES_AT_ONCE:
        return _convolve_padded(x, kernel)
    if size // batch <= 2 * _BYTES_AT_ONCE:
        axis, total, length, halo = 0, batch, _longest_part(batch, size), 0
    else:
        axis, total, length, halo = 1, 2 * rows, 2 * _longest_part(rows, size), 2

    def part(start: Value) -> list[Value]:
        return [_convolve_padded(stored(hlo.narrow(x, axis, start, length + halo)), kernel)]

    return in_loop(part, axis, total // length, length, None)[0]


def convolve(
    direct: Callable[[Window, Sequence[int], Value, Value], Value],
    window: Window,
    counts: Sequence[int],
    x: Value,
    weight: Value,
) -> Value:
    even = [count + count % 2 for count in counts]
    padded, weight = stored(window.padded(hlo.widen(x), even, 0)), hlo.widen(weight)
    padded = cropped(padded, [count + 2 for count in even])
    unpadded = Window(window.kernel, window.stride, [0, 0], window.dilation)
    y = _in_parts(padded, weight)
    is_wrong = ~(hlo.absolute(hlo.reduce_sum(y, range(4))) < math.inf)
    return cropped(replaced_if(is_wrong, y, lambda: direct(unpadded, even, padded, weight)), counts)
