"""Convolutions as im2col and a dot, or as sums of shifted slices, and which to use when.

XLA's dot beats its convolution on small images and for a weight's gradient, and its depthwise
convolution is slower than a sum of shifted slices by a factor of 20 to 70.
"""

import itertools
import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import convolving
from dynaxla.lowering.convolving import cropped, kernel_first
from dynaxla.lowering.windows import Window, interleave

# An im2col matrix beyond the cache loses to XLA's convolution, which builds it in tiles.
_MOST_PATCH_BYTES = 5 * 2**20
# A larger one, for a weight's gradient, is built in parts, to bound the temporaries.
_PATCH_BYTES_AT_ONCE = 30 * 2**20
_MOST_PARTS = 8
# A gather copies shorter runs element by element.
_SHORTEST_RUN = 32
# These two forms are unrolled, so their compile time grows with the count.
_MOST_DEPTHWISE_TAPS = 81
_MOST_PHASES = 16


def _has_own_form(x: Value, weight_shape: Sequence[Dim], groups: int) -> bool:
    """Whether the convolution is one for the forms in this module, not for XLA's op."""
    fixed = all(isinstance(dim, int) for dim in (*x.shape[1:], *weight_shape))
    if not fixed or not 0 < math.prod(x.extent) < 2**30:
        return False
    depthwise = groups == weight_shape[0] and weight_shape[1] == 1
    return groups == 1 or (depthwise and math.prod(weight_shape[2:]) <= _MOST_DEPTHWISE_TAPS)


def _im2col(x: Value, window: Window, counts: Sequence[Dim]) -> list[Value]:
    """The matrix with a row for each window, in parts that need not all exist at once."""
    rows, width = x.extent[0] * math.prod(map(int, counts)), math.prod(window.kernel) * x.extent[-1]
    if math.prod(window.kernel) == 1:
        [(_, only)] = window.taps(x.buffer, counts, 0)
        return [hlo.reshape(only, [rows, width])]
    [padded] = hlo.barrier(window.padded(x.buffer, counts, 0))
    # Neighbours along the last axis lie together, and are copied as one run.
    joined = window.kernel[-1] if window.dilation[-1] == 1 else 1
    shape = [x.extent[0], *counts, *window.kernel[:-1], window.kernel[-1] // joined]
    starts = hlo.iota(shape, 0, hlo.i32)
    for axis, length in enumerate(padded.extent[1:-1]):
        place = hlo.iota(shape, 1 + axis, hlo.i32) * window.stride[axis]
        tap = hlo.iota(shape, 1 + len(counts) + axis, hlo.i32) * window.dilation[axis]
        starts = starts * length + place + tap
    starts = hlo.reshape(starts * x.extent[-1], [rows, starts.numel // rows])
    count = min(math.ceil(rows * width * x.dtype.bits / 8 / _PATCH_BYTES_AT_ONCE), _MOST_PARTS)
    memory, step, parts = hlo.reshape(padded, [padded.numel]), math.ceil(rows / count), []
    for first in range(0, rows, step):
        # Fused with its neighbours, the gather would work out an address for every element.
        [some] = hlo.barrier(hlo.narrow(starts, 0, first, min(step, rows - first)))
        [runs] = hlo.barrier(hlo.take_runs(memory, some, joined * x.extent[-1]))
        parts.append(hlo.reshape(runs, [some.shape[0], width]))
    return parts


def _im2col_is_slow(x: Value, window: Window, groups: int) -> bool:
    """XLA's own convolution wins where patches are many, or short as with an image's channels."""
    taps, run = math.prod(window.kernel), window.kernel[-1] * x.extent[-1]
    size = math.prod(x.extent) * taps / math.prod(window.stride) * x.dtype.bits / 8
    return groups == 1 and taps > 1 and (run < _SHORTEST_RUN or size > _MOST_PATCH_BYTES)


@convolving.convolve.on("cpu")
def convolve(x: Value, weight: Value, window: Window, groups: int, counts: Sequence[Dim]) -> Value:
    x, weight = hlo.widen(x), hlo.widen(weight)
    if not _has_own_form(x, weight.shape, groups) or _im2col_is_slow(x, window, groups):
        return convolving.convolve.portable(x, weight, window, groups, counts)
    channels = weight.extent[0]
    if groups > 1:
        [kernel] = hlo.barrier(
            hlo.reshape(kernel_first(weight), [weight.numel // channels, channels])
        )
        taps = window.taps(x, counts, 0, stored=True)
        terms = [tap * hlo.narrow(kernel, 0, row, 1) for row, (_, tap) in enumerate(taps)]
        return sum(terms[1:], terms[0])
    kernel = hlo.reshape(hlo.move_axis(weight, 1, -1), [channels, weight.numel // channels])
    y = hlo.concatenate([hlo.einsum("pk,ok->po", p, kernel) for p in _im2col(x, window, counts)], 0)
    return hlo.reshape(y, [x.extent[0], *counts, channels]).labelled(
        [x.shape[0], *counts, channels]
    )


@convolving.weight_gradient.on("cpu")
def weight_gradient(x: Value, grad: Value, window: Window, groups: int) -> Value:
    x, grad = hlo.widen(x), hlo.widen(grad)
    shape = [grad.shape[-1], x.shape[-1] // groups, *window.kernel]
    counts = grad.shape[1:-1]
    if not _has_own_form(x, shape, groups) or not all(isinstance(count, int) for count in counts):
        return convolving.weight_gradient.portable(x, grad, window, groups)
    grad = hlo.align(grad, [x.shape[0], *grad.shape[1:]])
    x, grad = hlo.mask(x, [0], 0).buffer, hlo.mask(grad, [0], 0).buffer
    if groups > 1:
        taps = window.taps(x, counts, 0, stored=True)
        sums = [hlo.reduce_sum(tap * grad, range(x.ndim - 1)) for _, tap in taps]
        return hlo.reshape(hlo.stack(sums, 1), shape)
    rows, first, products = hlo.reshape(grad, [grad.numel // shape[0], shape[0]]), 0, []
    for part in _im2col(x, window, counts):
        products.append(hlo.einsum("po,pk->ok", hlo.narrow(rows, 0, first, part.shape[0]), part))
        first += part.extent[0]
    total = sum(products[1:], products[0])
    return hlo.move_axis(hlo.reshape(total, [shape[0], *window.kernel, shape[1]]), -1, 1)


@convolving.input_gradient.on("cpu")
def input_gradient(
    grad: Value, weight: Value, window: Window, groups: int, lengths: Sequence[Dim]
) -> Value:
    grad, weight = hlo.widen(grad), hlo.widen(weight)
    adjoint, ones = convolving.adjoint(weight, groups), [1] * len(lengths)
    reach = convolving.adjoint_padding(window)
    if _has_own_form(grad, adjoint.shape, groups) and all(isinstance(n, int) for n in lengths):
        if list(window.stride) == ones:
            return convolve(
                grad, adjoint, Window(window.kernel, ones, reach, window.dilation), groups, lengths
            )
        if list(window.dilation) == ones and math.prod(window.stride) <= _MOST_PHASES:
            return _by_phases(grad, adjoint, window, groups, reach, list(map(int, lengths)))
    return convolving.input_gradient.portable(grad, weight, window, groups, lengths)


def _by_phases(
    grad: Value, adjoint: Value, window: Window, groups: int, reach: list[int], lengths: list[int]
) -> Value:
    """Positions that agree modulo the stride share a small kernel, so no zeros are multiplied."""
    ones = [1] * len(lengths)
    counts = [-(-length // step) for length, step in zip(lengths, window.stride, strict=True)]
    phases = []
    for phase in itertools.product(*map(range, window.stride)):
        weight, before = adjoint, []
        for axis, step in enumerate(window.stride):
            margin, first = divmod(reach[axis] - phase[axis], step)
            taps = len(range(first, window.kernel[axis], step))
            weight = hlo.narrow(weight, axis + 2, first, taps, step)
            before.append(margin)
        if 0 in weight.extent:
            phases.append(hlo.full([grad.shape[0], *counts, adjoint.shape[0]], 0, grad.dtype))
        else:
            phases.append(
                convolve(
                    grad, weight, Window(weight.extent[2:], ones, before, ones), groups, counts
                )
            )
    return cropped(interleave(phases, window.stride), lengths)
