"""Convolution of any rank, plain or transposed, and its gradients."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import along, aten, per_axis
from dynaxla.lowering.convolving import convolve, input_gradient, weight_gradient
from dynaxla.lowering.table import Op, rule
from dynaxla.lowering.windows import Window, channels_first, channels_last

Ints = Sequence[int]


def _window(weight: Value, stride: Ints, padding: Ints, dilation: Ints) -> Window:
    require(weight.dtype.is_float or weight.dtype.is_integer, f"its operands are {weight.dtype}")
    rank = weight.ndim - 2
    return Window(*(per_axis(v, rank) for v in (weight.shape[2:], stride, padding, dilation)))


@rule(aten.convolution)
def convolution(
    op: Op,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: Dim,
) -> Value:
    window = _window(weight, stride, padding, dilation)
    apply = input_gradient if transposed else convolve
    y = apply(channels_last(x), weight, window, int(groups), op.shape[2:])
    return channels_first(y if bias is None else y + along(bias, -1, y))


@rule(aten.convolution_backward)
def convolution_backward(
    op: Op,
    grad: Value,
    x: Value,
    weight: Value,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: Dim,
    wanted: Sequence[bool],
) -> list[Value]:
    window, groups = _window(weight, stride, padding, dilation), int(groups)
    grad, x = channels_last(grad), channels_last(x)
    adjoint = convolve if transposed else input_gradient
    wide, narrow = (grad, x) if transposed else (x, grad)
    return [
        channels_first(adjoint(grad, weight, window, groups, x.shape[1:-1])),
        weight_gradient(wide, narrow, window, groups)
        if wanted[1]
        else hlo.full(weight.shape, 0, x.dtype),
        hlo.reduce_sum(hlo.widen(grad), range(grad.ndim - 1)),
    ]
