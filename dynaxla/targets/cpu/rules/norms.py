"""Batch norm's sums in a kernel, where the channels are last in memory, as after a convolution."""

import math

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.kernels import moments
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.rules import norms
from dynaxla.lowering.storing import stored
from dynaxla.targets.cpu import kernel_calls
from dynaxla.targets.cpu.products import minor_letter

# With fewer, the kernel saves less than generating it costs.
_FEWEST_ELEMENTS = 2**15


def _in_blocks(x: Value, *gradient: Value) -> tuple[moments.Sizes, Value, Value] | None:
    """The kernel's sizes and its two results, [blocks, channels]. None if it does not suit."""
    tile, channels = kernel_calls.tile(), x.extent[1]
    is_last = minor_letter(x, "nc" + "s" * (x.ndim - 2)) == "c"
    is_fixed = all(isinstance(n, int) for n in x.shape[1:])
    if not (tile and is_last and is_fixed and x.dtype is hlo.f32 and x.volume >= _FEWEST_ELEMENTS):
        return None
    x = hlo.compact(x, [0])
    operands = [hlo.align(v, x.shape) if v.ndim > 1 else v for v in (x, *gradient)]
    operands = [stored(hlo.move_axis(v, 1, -1)) if v.ndim > 1 else v for v in operands]
    kernel, sizes = moments.plan(tile, bool(gradient), x.volume // channels, channels)
    sizes = sizes._replace(rows=hlo.as_value(x.shape[0], hlo.i64) * math.prod(x.extent[2:]))
    result = [sizes.tasks, channels], hlo.f32
    first, second = kernel_calls.call(kernel, sizes, operands, result, result)
    return sizes, first, second


@norms.channel_moments.on("cpu")
def channel_moments(x: Value) -> tuple[Value, Value]:
    if not (found := _in_blocks(x)):
        return norms.channel_moments.portable(x)
    sizes, sums, squares = found
    starts = hlo.iota([sizes.tasks, 1], 0, hlo.i64) * sizes.block
    counts = hlo.convert(hlo.clamp(sizes.rows - starts, 0, sizes.block), hlo.f32)
    total = hlo.convert(sizes.rows, hlo.f32)
    mean = true_divide(hlo.reduce_sum(sums, [0]), total)
    # The variance within the blocks, and that between them.
    shifts = sums / hlo.maximum(counts, 1) - mean
    return mean, true_divide(hlo.reduce_sum(squares + counts * shifts * shifts, [0]), total)


@norms.channel_gradients.on("cpu")
def channel_gradients(grad: Value, x: Value, centre: Value, rstd: Value) -> tuple[Value, Value]:
    if not (found := _in_blocks(x, grad, centre)):
        return norms.channel_gradients.portable(grad, x, centre, rstd)
    _, sums, products = found
    return hlo.reduce_sum(products, [0]) * rstd, hlo.reduce_sum(sums, [0])
