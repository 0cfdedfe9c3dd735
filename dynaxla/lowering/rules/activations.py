"""Activation functions and their gradients."""

import functools
import math

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.lowering import numerics
from dynaxla.lowering.arguments import aten, axis_of
from dynaxla.lowering.promotion import literal
from dynaxla.lowering.table import Op, pointwise, rule

_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715

activation = functools.partial(pointwise, floats_only=True)

pointwise(aten.sigmoid.default)(numerics.sigmoid)


@pointwise(aten.sigmoid_backward.default)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * hlo.conjugate((1 - y) * y)


@pointwise(aten.tanh_backward.default)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * hlo.conjugate(1 - y * y)


@pointwise(aten.relu.default)
def relu(x: Value) -> Value:
    require(x.dtype.kind not in ("bool", "complex"), "its operand has no sign")
    return hlo.maximum(x, 0)


@pointwise(aten.threshold.default)
def threshold(x: Value, limit: Value, value: Value) -> Value:
    return hlo.where(x <= limit, value, x)


@pointwise(aten.threshold_backward.default)
def threshold_backward(grad: Value, x: Value, limit: Value) -> Value:
    return hlo.where(x <= limit, 0, grad)


@pointwise(aten.hardtanh_backward.default)
def hardtanh_backward(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return hlo.where((x <= low) | (x >= high), 0, grad)


@activation(aten.leaky_relu.default)
def leaky_relu(x: Value, slope: Value) -> Value:
    return hlo.where(x > 0, x, x * slope)


@pointwise(aten.leaky_relu_backward.default)
def leaky_relu_backward(grad: Value, x: Value, slope: Value, is_result: bool) -> Value:
    require(not is_result or (literal(slope) or 0) >= 0, "the result does not tell the sign")
    return hlo.where(x > 0, grad, grad * slope)


@pointwise(aten.silu.default)
def silu(x: Value) -> Value:
    require(x.dtype.is_float or x.dtype.is_complex, "its operand is not of floats")
    return x / (1 + hlo.exp(-x))


@pointwise(aten.silu_backward.default)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = numerics.sigmoid(x)
    return grad * hlo.conjugate(gate * (1 + x * (1 - gate)))


def _gelu_tanh(x: Value) -> Value:
    """XLA's less exact `tanh` and `erf` suffice for GELU, which adds 1 and so loses more."""
    return hlo.tanh(_SQRT_2_OVER_PI * (x + _GELU_CUBIC * (x * x * x)))


@activation(aten.gelu.default)
def gelu(x: Value, *, approximate: str) -> Value:
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else hlo.erf(x * 0.5**0.5)))


@pointwise(aten.gelu_backward.default)
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        tanh = _gelu_tanh(x)
        slope = (1 - tanh * tanh) * (_SQRT_2_OVER_PI * (1 + 3 * _GELU_CUBIC * (x * x)))
        return grad * 0.5 * (1 + tanh + x * slope)
    density = hlo.exp(x * x * -0.5) * (_SQRT_2_OVER_PI / 2)
    return grad * (0.5 * (1 + hlo.erf(x * 0.5**0.5)) + x * density)


@activation(aten.elu.default)
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return hlo.where(x > 0, x * scale, hlo.expm1(x * input_scale) * (alpha * scale))


@activation(aten.celu.default)
def celu(x: Value, alpha: Value) -> Value:
    require(literal(alpha) != 0, "alpha is zero")
    return hlo.where(x > 0, x, hlo.expm1(x / alpha) * alpha)


@activation(aten.elu_backward.default)
def elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    require(not is_result or (literal(alpha) or 0) >= 0, "the result does not tell the sign")
    below = x + alpha * scale if is_result else hlo.exp(x * input_scale) * (alpha * scale)
    return grad * hlo.where(x <= 0, below * input_scale, scale)


@activation(aten.hardsigmoid.default)
def hardsigmoid(x: Value) -> Value:
    return numerics.true_divide(hlo.clamp(x + 3, 0, 6), hlo.as_value(6, x.dtype))


@activation(aten.hardsigmoid_backward.default)
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return hlo.where((x > -3) & (x < 3), grad * (1 / 6), 0)


@activation(aten.hardswish.default)
def hardswish(x: Value) -> Value:
    return x * hlo.clamp(x + 3, 0, 6) * (1 / 6)


@activation(aten.hardswish_backward.default)
def hardswish_backward(grad: Value, x: Value) -> Value:
    return hlo.where(x <= -3, 0, hlo.where(x < 3, grad * (x * (1 / 3) + 0.5), grad))


@activation(aten.softplus.default)
def softplus(x: Value, beta: Value, limit: Value) -> Value:
    return hlo.where(x * beta > limit, x, hlo.log1p(hlo.exp(x * beta)) / beta)


@activation(aten.softplus_backward.default)
def softplus_backward(grad: Value, x: Value, beta: Value, limit: Value) -> Value:
    return hlo.where(x * beta > limit, grad, grad * numerics.sigmoid(x * beta))


def _mish_gate(x: Value) -> Value:
    """``tanh(softplus(x))`` with one `exp`, capped at 30, where the result has long been 1."""
    power = hlo.exp(hlo.minimum(x, 30))
    excess = power * (power + 2)
    return excess / (excess + 2)


@activation(aten.mish.default)
def mish(x: Value) -> Value:
    return x * _mish_gate(x)


@activation(aten.mish_backward.default)
def mish_backward(grad: Value, x: Value) -> Value:
    gate = _mish_gate(x)
    return grad * (gate + x * numerics.sigmoid(x) * (1 - gate * gate))


@rule(aten.log_sigmoid_forward.default)
def log_sigmoid(op: Op, x: Value) -> tuple[Value, Value]:
    require(x.dtype.is_float, "its operand is not of real floats")
    x, buffer = hlo.widen(x), op.results[1]
    assert buffer is not None
    saved = hlo.exp(-hlo.absolute(x)) if x.ndim == len(buffer.shape) else None
    if saved is None or 0 in map(hlo.capacity, buffer.shape):
        saved = hlo.full(buffer.shape, 0, x.dtype)
    return hlo.minimum(x, 0) - hlo.log1p(hlo.exp(-hlo.absolute(x))), saved


@rule(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(op: Op, grad: Value, x: Value, buffer: Value) -> Value:
    return hlo.widen(grad) * numerics.sigmoid(-hlo.widen(x))


@activation(aten.hardshrink.default)
def hardshrink(x: Value, limit: Value) -> Value:
    return shrink_backward(x, x, limit)


@activation(aten.softshrink.default)
def softshrink(x: Value, limit: Value) -> Value:
    hlo.check(limit >= 0, "lambda must be greater or equal to 0")
    return x - hlo.clamp(x, -limit, limit)


@activation(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(grad: Value, x: Value, limit: Value) -> Value:
    return hlo.where(hlo.absolute(x) <= limit, 0, grad)


activation(aten._prelu_kernel.default)(leaky_relu)


@rule(aten._prelu_kernel_backward.default)
def prelu_backward(op: Op, grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    grad, x, slope = map(hlo.widen, (grad, x, slope))
    return hlo.where(x > 0, grad, grad * slope), hlo.where(x > 0, 0, grad * x)


@activation(aten.rrelu_with_noise_backward.default)
def rrelu_backward(
    grad: Value, x: Value, noise: Value, low: Value, high: Value, training: bool, is_result: bool
) -> Value:
    return grad * noise if training else hlo.where(x > 0, grad, grad * ((low + high) * 0.5))


def _value_and_gate(x: Value, axis: int) -> tuple[Value, Value]:
    require(x.dtype.is_float, "its operand is not of real floats")
    x, half = hlo.widen(x), x.shape[axis] // 2
    return hlo.narrow(x, axis, 0, half), numerics.sigmoid(hlo.narrow(x, axis, half, half))


@rule(aten.glu.default)
def glu(op: Op, x: Value, dim: int) -> Value:
    value, gate = _value_and_gate(x, axis_of(x, dim))
    return value * gate


@rule(aten.glu_backward.default)
def glu_backward(op: Op, grad: Value, x: Value, dim: int) -> Value:
    value, gate = _value_and_gate(x, axis_of(x, dim))
    gated = hlo.widen(grad) * gate
    return hlo.concatenate([gated, gated * value * (1 - gate)], dim)
