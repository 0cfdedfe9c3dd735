"""Convolutions as im2col and a dot, or as sums of shifted slices, and which form to use when.

XLA's dot beats its convolution on small images and for a weight's gradient, and its depthwise
convolution is slower than a sum of shifted slices by a factor of 20 to 70.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import convolving, tuning, windows
from dynaxla.lowering.context import settings
from dynaxla.lowering.convolving import cropped, kernel_first
from dynaxla.lowering.storing import stored
from dynaxla.lowering.windows import Window, interleave
from dynaxla.targets.cpu import host, winograd
from dynaxla.targets.cpu.products import minor_letter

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


@windows.channels_last.on("cpu")
def channels_last(x: Value) -> Value:
    """Moved once. Otherwise each window, phase or padded copy would be transposed for itself."""
    moved = windows.channels_last.portable(x)
    return hlo.barrier(moved)[0] if moved.op.name == "transpose" else moved


def _has_own_form(x: Value, weight_shape: Sequence[Dim], groups: int) -> bool:
    """Whether the convolution is one for the forms in this module, not for XLA's op."""
    fixed = all(isinstance(dim, int) for dim in (*x.shape[1:], *weight_shape))
    if not fixed or not 0 < math.prod(x.extent) < 2**30:
        return False
    if _is_depthwise(weight_shape, groups):
        return math.prod(weight_shape[2:]) <= _MOST_DEPTHWISE_TAPS
    return True


def _is_depthwise(weight_shape: Sequence[Dim], groups: int) -> bool:
    return groups > 1 and groups == weight_shape[0] and weight_shape[1] == 1


def _im2col(x: Value, window: Window, counts: Sequence[Dim], unit: int) -> list[Value]:
    """The matrix with a row for each window, in parts that need not all exist at once.

    The rows of each part are a multiple of `unit`.
    """
    rows, width = x.extent[0] * math.prod(map(int, counts)), math.prod(window.kernel) * x.extent[-1]
    if math.prod(window.kernel) == 1:
        [(_, only)] = window.taps(x.buffer, counts, 0)
        return [hlo.reshape(only, [rows, width])]
    padded = stored(window.padded(x.buffer, counts, 0))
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
    memory, step, parts = (
        hlo.reshape(padded, [padded.numel]),
        math.ceil(rows / unit / count) * unit,
        [],
    )
    for first in range(0, rows, step):
        # Fused with its neighbours, the gather would work out an address for every element.
        [some] = hlo.barrier(hlo.narrow(starts, 0, first, min(step, rows - first)))
        [runs] = hlo.barrier(hlo.take_runs(memory, some, joined * x.extent[-1]))
        parts.append(hlo.reshape(runs, [some.shape[0], width]))
    return parts


def _im2col_is_slow(x: Value, window: Window) -> bool:
    """XLA's own convolution wins where patches are many, or short as with an image's channels."""
    taps, run = math.prod(window.kernel), window.kernel[-1] * x.extent[-1]
    size = math.prod(x.extent) * taps / math.prod(window.stride) * x.dtype.bits / 8
    return taps > 1 and (run < _SHORTEST_RUN or size > _MOST_PATCH_BYTES)


@convolving.convolve.on("cpu")
def convolve(x: Value, weight: Value, window: Window, groups: int, counts: Sequence[Dim]) -> Value:
    factors = _factor_type(x, weight)
    if not _has_own_form(x, weight.shape, groups):
        return _native(window, groups, counts, x, weight)
    forms: dict[str, tuning.Form] = {"native": functools.partial(_native, window, groups, counts)}
    if _is_depthwise(weight.shape, groups):
        forms = {"slices": functools.partial(_shifted_slices, window, counts)}
    else:
        forms["im2col"] = functools.partial(_by_im2col, window, groups, counts, factors)
        # Only YNNPACK's dot has bfloat16 instructions, and XLA has no fast float64 kernel.
        is_plain = factors is hlo.f32 and groups == 1
        forms = tuning.preferring(
            "native" if is_plain and _im2col_is_slow(x, window) else "im2col", forms
        )
        if is_plain and tuning.is_measuring() and winograd.applies(window, groups):
            lengths = list(map(int, counts))
            forms["winograd"] = functools.partial(winograd.convolve, _direct, window, lengths)
            # A NaN in the padding would have it computed twice.
            x = hlo.mask(x, [0], 0)
    y = tuning.choose(f"convolution {window} {groups} {counts}", forms, x.buffer, weight)
    return y.labelled([x.shape[0], *counts, weight.shape[0]])


def _factor_type(x: Value, weight: Value) -> hlo.DType:
    may_round = x.dtype is hlo.f32 and settings().convolution_precision == "bf16"
    is_narrow = x.dtype is weight.dtype is hlo.bf16 or may_round
    return hlo.bf16 if is_narrow and host.has_bfloat16_products() else x.dtype.widened


def _native(window: Window, groups: int, counts: Sequence[Dim], x: Value, weight: Value) -> Value:
    return convolving.convolve.portable(hlo.widen(x), hlo.widen(weight), window, groups, counts)


def _direct(window: Window, counts: Sequence[int], x: Value, weight: Value) -> Value:
    return _native(window, 1, counts, x, weight)


def _shifted_slices(window: Window, counts: Sequence[Dim], x: Value, weight: Value) -> Value:
    channels = weight.extent[0]
    kernel = hlo.reshape(kernel_first(hlo.widen(weight)), [weight.numel // channels, channels])
    kernel = stored(kernel)
    taps = window.taps(hlo.widen(x), counts, 0, stored=True)
    terms = [tap * hlo.narrow(kernel, 0, row, 1) for row, (_, tap) in enumerate(taps)]
    return sum(terms[1:], terms[0])


def _by_groups(x: Value, groups: int) -> Value:
    """Each group of channels becomes a batch of its own, the group being the major axis."""
    if groups == 1:
        return x
    split = hlo.reshape(x, [*x.shape[:-1], groups, x.shape[-1] // groups])
    return hlo.reshape(
        hlo.move_axis(split, -2, 0), [groups * x.shape[0], *split.shape[1:-2], split.shape[-1]]
    )


def _grouped_im2col(
    x: Value, window: Window, groups: int, counts: Sequence[Dim]
) -> list[tuple[int, int, Value]]:
    """Parts of [groups, windows, taps], each with its first group and its first window."""
    if groups == 1:
        parts = _im2col(x, window, counts, 1)
        starts = itertools.accumulate((part.extent[0] for part in parts), initial=0)
        return [
            (0, start, hlo.unsqueeze(part, 0)) for start, part in zip(starts, parts, strict=False)
        ]
    rows = x.extent[0] * math.prod(map(int, counts))
    parts = _im2col(_by_groups(x, groups), window, counts, rows)
    starts = itertools.accumulate((part.extent[0] // rows for part in parts), initial=0)
    return [
        (start, 0, hlo.reshape(part, [part.extent[0] // rows, rows, part.extent[1]]))
        for start, part in zip(starts, parts, strict=False)
    ]


def _by_im2col(
    window: Window, groups: int, counts: Sequence[Dim], factors: hlo.DType, x: Value, weight: Value
) -> Value:
    channels, wide = weight.extent[0], x.dtype.widened
    weight = hlo.convert(weight, factors) if factors is hlo.bf16 else weight
    taps = weight.numel // channels
    parts = _grouped_im2col(hlo.convert(x, factors), window, groups, counts)
    if groups > 1:
        kernel = hlo.reshape(hlo.move_axis(weight, 1, -1), [groups, channels // groups, taps])
        products = [
            hlo.einsum("gpk,gok->gpo", part, hlo.narrow(kernel, 0, first, part.extent[0]), wide)
            for first, _, part in parts
        ]
        y = hlo.move_axis(hlo.concatenate(products, 0), 0, 1)
        return hlo.reshape(y, [x.extent[0], *counts, channels])
    if minor_letter(weight, "o" + "k" * (weight.ndim - 1)) == "o":
        kernel = hlo.transpose(hlo.reshape(kernel_first(weight), [taps, channels]), [1, 0])
    else:
        kernel = hlo.reshape(hlo.move_axis(weight, 1, -1), [channels, taps])
    products = [hlo.einsum("pk,ok->po", hlo.squeeze(part, 0), kernel, wide) for *_, part in parts]
    return hlo.reshape(hlo.concatenate(products, 0), [x.extent[0], *counts, channels])


@convolving.weight_gradient.on("cpu")
def weight_gradient(x: Value, grad: Value, window: Window, groups: int) -> Value:
    factors, x, grad = _factor_type(x, grad), hlo.widen(x), hlo.widen(grad)
    shape = [grad.shape[-1], x.shape[-1] // groups, *window.kernel]
    counts = grad.shape[1:-1]
    if not _has_own_form(x, shape, groups) or not all(isinstance(count, int) for count in counts):
        return convolving.weight_gradient.portable(x, grad, window, groups)
    grad = hlo.align(grad, [x.shape[0], *grad.shape[1:]])
    x, grad = hlo.mask(x, [0], 0).buffer, hlo.mask(grad, [0], 0).buffer
    if _is_depthwise(shape, groups):
        taps = window.taps(x, counts, 0, stored=True)
        sums = [hlo.reduce_sum(tap * grad, range(x.ndim - 1)) for _, tap in taps]
        return hlo.reshape(hlo.stack(sums, 1), shape)
    grad = hlo.convert(_by_groups(grad, groups), factors)
    rows = hlo.reshape(grad, [groups, grad.numel // shape[0], shape[0] // groups])
    products = []
    for group, window_index, part in _grouped_im2col(
        hlo.convert(x, factors), window, groups, counts
    ):
        own = hlo.narrow(
            hlo.narrow(rows, 0, group, part.extent[0]), 1, window_index, part.extent[1]
        )
        if groups == 1:
            products.append(
                hlo.einsum("po,pk->ok", hlo.squeeze(own, 0), hlo.squeeze(part, 0), x.dtype)
            )
        else:
            products.append(hlo.einsum("gpo,gpk->gok", own, part, x.dtype))
    total = sum(products[1:], products[0]) if groups == 1 else hlo.concatenate(products, 0)
    return hlo.move_axis(hlo.reshape(total, [shape[0], *window.kernel, shape[1]]), -1, 1)


@convolving.input_gradient.on("cpu")
def input_gradient(
    grad: Value, weight: Value, window: Window, groups: int, lengths: Sequence[Dim]
) -> Value:
    adjoint, ones = convolving.adjoint(weight, groups), [1] * len(lengths)
    reach = convolving.adjoint_padding(window)
    if _has_own_form(grad, adjoint.shape, groups) and all(isinstance(n, int) for n in lengths):
        if list(window.stride) == ones:
            return convolve(
                grad, adjoint, Window(window.kernel, ones, reach, window.dilation), groups, lengths
            )
        if list(window.dilation) == ones and math.prod(window.stride) <= _MOST_PHASES:
            return _by_phases(grad, adjoint, window, groups, reach, list(map(int, lengths)))
    return convolving.input_gradient.portable(
        hlo.widen(grad), hlo.widen(weight), window, groups, lengths
    )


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
            phases.append(
                hlo.full([grad.shape[0], *counts, adjoint.shape[0]], 0, grad.dtype.widened)
            )
        else:
            phases.append(
                convolve(
                    grad, weight, Window(weight.extent[2:], ones, before, ones), groups, counts
                )
            )
    return cropped(interleave(phases, window.stride), lengths)
