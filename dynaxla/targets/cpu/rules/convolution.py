"""Convolutions run in our kernels wherever one takes them, and otherwise as XLA's own op."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import convolving, windows
from dynaxla.lowering.windows import Window
from dynaxla.targets.cpu import kernel_convolutions


@windows.channels_last.on("cpu")
def channels_last(x: Value) -> Value:
    """Moved once. Otherwise each window or padded copy would be transposed for itself."""
    moved = windows.channels_last.portable(x)
    return hlo.barrier(moved)[0] if moved.op.name == "transpose" else moved


@convolving.convolve.on("cpu")
def convolve(x: Value, weight: Value, window: Window, groups: int, counts: Sequence[Dim]) -> Value:
    arguments = hlo.widen(x), hlo.widen(weight), window, groups, counts
    y = kernel_convolutions.convolve(*arguments)
    return convolving.convolve.portable(*arguments) if y is None else y


@convolving.weight_gradient.on("cpu")
def weight_gradient(x: Value, grad: Value, window: Window, groups: int) -> Value:
    arguments = hlo.widen(x), hlo.widen(grad), window, groups
    y = kernel_convolutions.weight_gradient(*arguments)
    return convolving.weight_gradient.portable(*arguments) if y is None else y


@convolving.input_gradient.on("cpu")
def input_gradient(
    grad: Value, weight: Value, window: Window, groups: int, lengths: Sequence[Dim]
) -> Value:
    arguments = hlo.widen(grad), hlo.widen(weight), window, groups, lengths
    y = kernel_convolutions.input_gradient(*arguments)
    return convolving.input_gradient.portable(*arguments) if y is None else y
