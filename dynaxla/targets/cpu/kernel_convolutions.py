"""Convolutions in our own kernels, which read activations in place and weights as they are stored.

Each function returns None for a convolution that no kernel takes.
"""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.axes import as_prefix
from dynaxla.ir.sizes import Dim
from dynaxla.kernels.convolution import epilogue, forward
from dynaxla.kernels.convolution import weight_gradient as gradient
from dynaxla.kernels.convolution.columns import Channels, Columns
from dynaxla.kernels.convolution.weights import Strides
from dynaxla.kernels.convolution.windows import Axis, Geometry
from dynaxla.kernels.tiles import Tile
from dynaxla.lowering.convolving import kernel_first, swapped_channels
from dynaxla.lowering.promotion import literal
from dynaxla.lowering.windows import Window
from dynaxla.targets.cpu import kernel_calls
from dynaxla.targets.cpu.products import column_sums, minor_letter

# With fewer channels, finding a tap's inputs takes too long beside multiplying them.
_FEW_CHANNELS = 16


def _tile_for(x: Value, out_shape: Sequence[Dim], weight_shape: Sequence[Dim]) -> Tile | None:
    is_fixed = all(isinstance(n, int) for n in (x.shape[-1], out_shape[-1], *weight_shape))
    is_empty = 0 in (*x.extent, *map(hlo.capacity, out_shape))
    is_float32 = x.dtype is hlo.f32
    return kernel_calls.tile() if is_fixed and is_float32 and not is_empty else None


def _axes(window: Window, lengths: Sequence[Dim], counts: Sequence[Dim]) -> list[Axis]:
    return [
        Axis(n, hlo.capacity(n), count, hlo.capacity(count), taps, stride, -padding, dilation)
        for n, count, taps, stride, padding, dilation in zip(
            lengths,
            counts,
            window.kernel,
            window.stride,
            window.padding,
            window.dilation,
            strict=True,
        )
    ]


def _before_padding(x: Value, axes: list[Axis]) -> tuple[Value, list[Axis]]:
    """Zeros that the program put around the images need not be in memory."""
    if x.op.name != "pad" or literal(x.op.operands[1]) != 0:
        return x, axes
    inner, before = x.op.operands[0], x.op.attributes["edge_padding_low"]
    is_fixed = all(isinstance(n, int) for n in (*x.shape[1:], *inner.shape[1:]))
    is_in_space = (inner.extent[0], inner.extent[-1]) == (x.extent[0], x.extent[-1])
    if not (is_fixed and is_in_space and inner.volume) or any(x.op.attributes["interior_padding"]):
        return x, axes
    return inner.labelled([x.shape[0], *inner.shape[1:]]), [
        axis._replace(length=length, extent=length, origin=axis.origin - margin)
        for axis, length, margin in zip(axes, inner.extent[1:], before[1:], strict=False)
    ]


def _joins_taps(x: Value, window: Window, groups: int) -> bool:
    """Whether to take the taps of the last axis, whose inputs lie together, as more channels."""
    are_neighbours = groups == window.dilation[-1] == 1 < window.kernel[-1]
    return are_neighbours and x.extent[-1] < _FEW_CHANNELS and isinstance(x.shape[-2], int)


def _with_joined_taps(x: Value, axes: list[Axis]) -> tuple[Value, list[Axis]]:
    """The last axis gets its zeros in memory, for a run may lie partly outside the image."""
    last = axes[-1]
    starts = (last.out_extent - 1) * last.stride + 1
    margins = -last.origin, max(starts + last.taps - 1 + last.origin - last.length, 0)
    x = hlo.pad(x, 0, hlo.replaced([(0, 0)] * x.ndim, -2, margins))
    return x, [*axes[:-1], last._replace(length=starts, extent=x.extent[-2], taps=1, origin=0)]


def _as_stored(weight: Value, minor: str) -> tuple[Value, list[int]]:
    """The weight's buffer, and the strides in it of the outputs, the inputs and the taps."""
    outputs, inputs, taps = *weight.extent[:2], math.prod(weight.extent[2:])
    if minor == "o":
        return kernel_first(weight), [1, outputs, inputs * outputs]
    if minor == "i":
        return hlo.move_axis(weight, 1, -1), [taps * inputs, 1, inputs]
    return weight, [inputs * taps, taps, 1]


def _minor_axis(weight: Value) -> str:
    return minor_letter(weight, "oi" + "t" * (weight.ndim - 2)) or "o"


def _call_forward(
    tile: Tile,
    x: Value,
    weights: Value,
    strides: Sequence[int],
    channels: Channels,
    axes: Sequence[Axis],
    shape: Sequence[Dim],
) -> Value | None:
    # The padding of the result's images is computed too, so that it shows no old memory.
    axes = [axis._replace(out_length=axis.out_extent) for axis in axes]
    batch, out_pitch = kernel_calls.prefix(x.shape[0]), channels.groups * channels.outputs
    geometry = Geometry.of(batch, x.extent[0], x.extent[-1], out_pitch, axes)
    if not geometry.fits:
        return None
    plan = forward.plan(tile, geometry, channels, Strides(weights.volume, *strides))
    # The pass in convolution_epilogues.py fills these in.
    unused = [hlo.constant(epilogue.recipe(), hlo.f32)] * epilogue.BUFFER_COUNT
    operands = [x, weights, *unused]
    return kernel_calls.call(*plan, operands, (shape, hlo.f32))[0]


def _compact(x: Value) -> Value:
    return hlo.compact(x, range(1, x.ndim - 1))


def convolve(
    x: Value, weight: Value, window: Window, groups: int, counts: Sequence[Dim]
) -> Value | None:
    shape = [x.shape[0], *map(as_prefix, counts), weight.shape[0]]
    if not (tile := _tile_for(x, shape, weight.shape)):
        return None
    x, channels = _compact(x), Channels(groups, weight.extent[1], weight.extent[0] // groups)
    x, axes = _before_padding(x, _axes(window, x.shape[1:-1], shape[1:-1]))
    if _joins_taps(x, window, groups):
        x, axes = _with_joined_taps(x, axes)
        channels = channels._replace(inputs=channels.inputs * window.kernel[-1])
        weights, (column, channel, tap) = _as_stored(weight, "o")
        tap *= window.kernel[-1]
    else:
        weights, (column, channel, tap) = _as_stored(weight, _minor_axis(weight))
    strides = channels.outputs * column, column, channel, tap
    return _call_forward(tile, x, weights, strides, channels, axes, shape)


def input_gradient(
    grad: Value, weight: Value, window: Window, groups: int, lengths: Sequence[Dim]
) -> Value | None:
    shape = [grad.shape[0], *map(as_prefix, lengths), weight.shape[1] * groups]
    if not (tile := _tile_for(grad, shape, weight.shape)):
        return None
    grad, channels = _compact(grad), Channels(groups, weight.extent[0] // groups, weight.extent[1])
    axes = [axis.transposed() for axis in _axes(window, shape[1:-1], grad.shape[1:-1])]
    # A phase has only some of the taps, which the kernel cannot pick from a run of them all.
    has_phases = math.prod(window.stride) > 1
    if Columns.of(tile, channels).narrow_group:
        # The columns of all groups must be evenly spaced.
        weight = swapped_channels(weight, groups)
        weights, (column, channel, tap) = _as_stored(
            weight, "o" if has_phases else _minor_axis(weight)
        )
    else:
        minor = _minor_axis(weight)
        weights, (channel, column, tap) = _as_stored(
            weight, "i" if has_phases and minor == "t" else minor
        )
    strides = channels.inputs * channel, column, channel, tap
    return _call_forward(tile, grad, weights, strides, channels, axes, shape)


def weight_gradient(x: Value, grad: Value, window: Window, groups: int) -> Value | None:
    outputs, inputs, *kernel = shape = [grad.shape[-1], x.shape[-1] // groups, *window.kernel]
    if not (tile := _tile_for(x, grad.shape, shape)):
        return None
    x = hlo.compact(x, range(x.ndim - 1))
    grad = hlo.align(_compact(grad), [x.shape[0], *map(as_prefix, grad.shape[1:])])
    axes, is_joined = _axes(window, x.shape[1:-1], grad.shape[1:-1]), _joins_taps(x, window, groups)
    if is_joined:
        x, axes = _with_joined_taps(x, axes)
    geometry = Geometry.of(x.shape[0], x.extent[0], x.extent[-1], grad.extent[-1], axes)
    if not geometry.fits:
        return None
    channels = Channels(groups, inputs * (kernel[-1] if is_joined else 1), outputs // groups)
    plan = gradient.plan(tile, geometry, channels)
    parts = [1, plan[1].parts, math.prod(shape)], hlo.f32
    total = column_sums(kernel_calls.call(*plan, [x, grad], parts)[0])
    if is_joined:
        return hlo.move_axis(hlo.reshape(total, [outputs, kernel[-1], inputs, *kernel[:-1]]), 1, -1)
    return hlo.reshape(total, shape)
