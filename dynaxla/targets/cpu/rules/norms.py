"""The sums of batch and group norm in a kernel, where the channels are last in memory."""

import math

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.kernels import moments
from dynaxla.lowering.arguments import count_along
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.rules import norms
from dynaxla.lowering.storing import stored
from dynaxla.targets.cpu import kernel_calls
from dynaxla.targets.cpu.products import minor_letter

# With fewer, the kernel saves less than generating it costs.
_FEWEST_ELEMENTS = 2**15
# Smaller blocks would leave XLA too much to add up.
_FEWEST_ROWS = 8


def _in_blocks(x: Value, by_sample: bool, *gradient: Value) -> tuple[Value, ...] | None:
    """Each block's true rows and two sums, as [(batch,) blocks, channels]. None if it won't suit."""
    tile, channels, area = kernel_calls.tile(), x.extent[1], math.prod(x.extent[2:])
    is_last = minor_letter(x, "nc" + "s" * (x.ndim - 2)) == "c"
    is_fixed = all(isinstance(n, int) for n in x.shape[1:])
    if not (tile and is_last and is_fixed and x.dtype is hlo.f32 and x.volume >= _FEWEST_ELEMENTS):
        return None
    x = hlo.compact(x, [0])
    rows = x.volume // channels
    kernel, sizes = moments.plan(tile, bool(gradient), rows, channels, area * by_sample)
    if sizes.block < _FEWEST_ROWS:
        return None
    sizes = sizes._replace(rows=hlo.as_value(x.shape[0], hlo.i64) * area)
    blocks = [x.shape[0], area // sizes.block] if by_sample else [sizes.tasks]
    operands = [stored(hlo.move_axis(hlo.align(v, x.shape), 1, -1)) for v in (x, *gradient[:1])]
    for centre in gradient[1:]:
        operands.append(stored(hlo.conform(hlo.unsqueeze(centre, -2), [*blocks, channels])))
    result = [*blocks, channels], hlo.f32
    starts = hlo.iota([*blocks, 1], -2, hlo.i64) * sizes.block
    counts = hlo.clamp((area if by_sample else sizes.rows) - starts, 0, sizes.block)
    return hlo.convert(counts, hlo.f32), *kernel_calls.call(kernel, sizes, operands, result, result)


@norms.channel_moments.on("cpu")
def channel_moments(x: Value, by_sample: bool = False) -> tuple[Value, Value]:
    if not (found := _in_blocks(x, by_sample)):
        return norms.channel_moments.portable(x, by_sample)
    (counts, sums, squares), blocks = found, [int(by_sample)]
    total = hlo.as_value(count_along(x, norms.summed_axes(x, by_sample)), hlo.f32)
    mean = true_divide(hlo.reduce_sum(sums, blocks), total)
    # The variance within the blocks, and that between them.
    shifts = sums / hlo.maximum(counts, 1) - hlo.unsqueeze(mean, -2)
    return mean, true_divide(hlo.reduce_sum(squares + counts * shifts * shifts, blocks), total)


@norms.channel_gradients.on("cpu")
def channel_gradients(grad: Value, x: Value, centre: Value, rstd: Value) -> tuple[Value, Value]:
    if not (found := _in_blocks(x, centre.ndim == 2, grad, centre)):
        return norms.channel_gradients.portable(grad, x, centre, rstd)
    (_, sums, products), blocks = found, [centre.ndim - 1]
    return hlo.reduce_sum(products, blocks) * rstd, hlo.reduce_sum(sums, blocks)
