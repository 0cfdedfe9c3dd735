"""A convolution and its two gradients, each as one StableHLO convolution.

Activations are ``[batch, *space, channels]`` and weights torch's ``[out, in / groups, *kernel]``.
Narrow floats give float32.
"""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.context import settings
from dynaxla.lowering.windows import Window


def _cropped(x: Value, lengths: Sequence[Dim]) -> Value:
    for axis, length in enumerate(lengths):
        x = hlo.narrow(x, axis + 1, 0, length)
    return x


def kernel_first(weight: Value) -> Value:
    return hlo.transpose(weight, [*range(2, weight.ndim), 1, 0])


def swapped_channels(weight: Value, groups: int) -> Value:
    """Within each group, outputs become inputs and inputs outputs."""
    out_channels, per_group, *kernel = weight.shape
    grouped = hlo.reshape(weight, [groups, out_channels // groups, per_group, *kernel])
    shape = [groups * per_group, out_channels // groups, *kernel]
    return hlo.reshape(hlo.move_axis(grouped, 2, 1), shape)


def _is_exact() -> bool:
    return settings().convolution_precision == "ieee"


@hlo.overridable
def convolve(x: Value, weight: Value, window: Window, groups: int, counts: Sequence[Dim]) -> Value:
    margins, ones = window.margins(x.shape[1:-1], counts), [1] * len(counts)
    pads = [(before, after if isinstance(after, int) else before) for before, after in margins]
    geometry = window.stride, pads, ones, window.dilation
    y = hlo.convolution(x, kernel_first(weight), *geometry, groups, exact=_is_exact())
    return _cropped(y, counts)


@hlo.overridable
def weight_gradient(x: Value, grad: Value, window: Window, groups: int) -> Value:
    space = list(range(1, x.ndim - 1))
    images = hlo.transpose(x, [x.ndim - 1, *space, 0])
    filters = hlo.transpose(grad, [*space, 0, x.ndim - 1])
    pads, ones = [(pad, pad) for pad in window.padding], [1] * len(space)
    geometry = window.dilation, pads, ones, window.stride
    y = hlo.convolution(images, filters, *geometry, batch_groups=groups, exact=_is_exact())
    return hlo.move_axis(_cropped(y, window.kernel), -1, 0)


@hlo.overridable
def input_gradient(
    grad: Value, weight: Value, window: Window, groups: int, lengths: Sequence[Dim]
) -> Value:
    """Also the forward pass of a transposed convolution."""
    # The far margin covers any remainder that the stride left; the excess is cut off.
    steps = map(max, window.stride, window.dilation)
    reach = [span - 1 - pad for span, pad in zip(window.spans, window.padding, strict=True)]
    pads = [(pad, pad + step - 1) for pad, step in zip(reach, steps, strict=True)]
    geometry = [1] * len(lengths), pads, window.stride, window.dilation
    kernel = kernel_first(hlo.reverse(swapped_channels(weight, groups), range(2, weight.ndim)))
    return _cropped(hlo.convolution(grad, kernel, *geometry, groups, exact=_is_exact()), lengths)
