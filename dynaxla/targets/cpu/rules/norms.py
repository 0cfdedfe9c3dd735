"""Layer norm, and the sums of batch and group norm, in kernels. The channels must be minor."""

import math
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.axes import merge
from dynaxla.ir.sizes import Dim
from dynaxla.kernels import layer_norm as row_norm
from dynaxla.kernels import moments
from dynaxla.kernels.formats import FORMATS
from dynaxla.lowering.arguments import aten, count_along
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.rules import norms
from dynaxla.lowering.storing import stored
from dynaxla.lowering.table import Op, rule
from dynaxla.targets.cpu import kernel_calls
from dynaxla.targets.cpu.products import minor_letter

# With fewer, the kernel saves less than generating it costs.
_FEWEST_ELEMENTS, _FEWEST_ROW_ELEMENTS = 2**15, 2**13
_ROW_TYPES = hlo.f32, hlo.bf16, hlo.f16
# Smaller blocks would leave XLA too much to add up.
_FEWEST_ROWS = 8


def _in_blocks(x: Value, by_sample: bool, *gradient: Value) -> tuple[Value, ...] | None:
    """Each block's true rows and two sums, as [(batch,) blocks, channels]. None if unsuitable."""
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


@rule(aten.native_layer_norm, target="cpu")
def layer_norm(
    op: Op, x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: Any
) -> Any:
    tile, width = kernel_calls.tile(), x.shape[-1]
    is_plain = len(shape) == 1 and isinstance(width, int) and x.dtype in _ROW_TYPES
    if not tile or not is_plain or x.volume < _FEWEST_ROW_ELEMENTS:
        return NotImplemented
    order = hlo.physical_order([x]) or range(x.ndim)
    if int(width) % row_norm.step_of(tile) or width > row_norm.WIDEST or order[-1] != x.ndim - 1:
        return NotImplemented
    x, width = hlo.transpose(x, order), int(width)
    rows = kernel_calls.true_rows(merge(x.shape[:-1]))
    planned = row_norm.plan(tile, FORMATS[x.dtype.name], rows, x.volume // width, width)
    # Adding -0.0 changes no number, not even a zero's sign.
    affine = [
        hlo.full([width], absent, hlo.f32) if given is None else hlo.convert(given, hlo.f32)
        for given, absent in ((weight, 1), (bias, -0.0))
    ]
    operands = [stored(x), *affine, hlo.as_value(eps, hlo.f32)]
    statistic = [*x.shape[:-1], 1], hlo.f32
    results = kernel_calls.call(*planned, operands, (x.shape, x.dtype), statistic, statistic)
    return [hlo.untranspose(result, order) for result in results]
