"""Dropout and random tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Operand, Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import random_bits
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import opaque
from dynaxla.lowering.promotion import cast, fill_value
from dynaxla.lowering.rules.sorting import argsort, search
from dynaxla.lowering.table import Op, rule


@rule(aten.native_dropout, random=True)
def dropout(op: Op, x: Value, p: Operand, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, hlo.full(x.shape, True, hlo.pred)
    _require_floats(op)
    keep = random_bits.uniform(op, x.shape, hlo.f32) >= cast(p, hlo.f32)
    # Where p is 1 nothing is kept, so the infinite scale is never selected.
    return dropout_backward(op, x, keep, 1 / (1 - cast(p, hlo.f64))), keep


@rule(aten.native_dropout_backward)
def dropout_backward(op: Op, grad: Value, keep: Value, scale: Operand) -> Value:
    dtype = op.dtype.widened
    factor = cast(scale, dtype) * (1 if keep.dtype is hlo.pred else cast(keep, dtype))
    return cast(grad, dtype) * hlo.where(cast(keep, hlo.pred), factor, 0)


def _require_floats(op: Op) -> None:
    require(op.dtype.is_float, "the result is not of real floats")


def _parameter(value: Operand, holds: Callable[[Value], Value], message: str) -> Value:
    number = cast(value, hlo.f64)
    hlo.check(holds(number), message)
    return number


def _unit(op: Op, stream: int = 0) -> Value:
    return random_bits.uniform(op, op.shape, op.dtype.real, stream)


@rule(aten.rand.default, aten.rand_like.default, random=True)
def rand(op: Op, *arguments: Any) -> Value:
    if op.dtype.is_complex:
        return hlo.make_complex(_unit(op), _unit(op, stream=1))
    _require_floats(op)
    return _unit(op)


@rule(aten.uniform.default, random=True)
def uniform(op: Op, x: Value, low: Operand, high: Operand) -> Value:
    _require_floats(op)
    low, high = (fill_value(limit, op.dtype.widened) for limit in (low, high))
    hlo.check((low <= high) & hlo.is_finite(high - low), "uniform_ expects a [from, to) range")
    draw = random_bits.uniform(op, op.shape, op.dtype.widened) * (high - low) + low
    # Rounding must not reach the open end.
    draw, low, high = (cast(value, op.dtype) for value in (draw, low, high))
    return hlo.where(draw >= high, low, draw)


def _standard_normal(op: Op, stream: int = 0) -> Value:
    """The quantile function at the midpoints of the uniform grid, all of which are exact."""
    dtype = op.dtype.real.widened
    centred = 2 * random_bits.uniform(op, op.shape, dtype, stream) - 1
    midpoints = opaque(centred) + 2.0 ** -random_bits.MANTISSA_BITS[dtype]
    return hlo.elementwise("chlo.erf_inv", midpoints) * math.sqrt(2)


@rule(aten.randn.default, aten.randn_like.default, random=True)
def randn(op: Op, *arguments: Any) -> Value:
    if op.dtype.is_complex:
        return hlo.make_complex(*(_standard_normal(op, part) * math.sqrt(0.5) for part in (0, 1)))
    _require_floats(op)
    return _standard_normal(op)


@rule(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, random=True)
@rule(aten.normal.float_float, random=True)
def normal(op: Op, mean: Operand, std: Operand, size: object = None) -> Value:
    _require_floats(op)
    mean, std = cast(mean, op.dtype.widened), cast(std, op.dtype.widened)
    hlo.check(std >= 0, "normal expects std >= 0.0")
    return _standard_normal(op) * std + mean


@rule(aten.normal_functional.default, random=True)
def normal_like(op: Op, x: Value, mean: Operand, std: Operand) -> Value:
    return normal(op, mean, std)


@rule(aten.log_normal.default, random=True)
def log_normal(op: Op, x: Value, mean: Operand, std: Operand) -> Value:
    std = _parameter(std, lambda std: std > 0, "log_normal_ expects std > 0.0")
    return hlo.exp(normal(op, mean, std))


def _standard_exponential(op: Op, shape: Sequence[Dim]) -> Value:
    """In float64, and never zero: samplers divide by it, or take its logarithm."""
    return -hlo.log1p(-hlo.maximum(random_bits.uniform(op, shape, hlo.f64), 2.0**-54))


@rule(aten.exponential.default, random=True)
def exponential(op: Op, x: Value, rate: Operand) -> Value:
    _require_floats(op)
    rate = _parameter(rate, lambda rate: rate > 0, "exponential_ expects lambda > 0.0")
    return _standard_exponential(op, op.shape) / rate


@rule(aten.geometric.default, random=True)
def geometric(op: Op, x: Value, p: Operand) -> Value:
    require(op.dtype.is_float or op.dtype.is_integer, "the result is not of real numbers")
    p = _parameter(p, lambda p: (p > 0) & (p < 1), "geometric_ expects p to be in (0, 1)")
    return hlo.ceil(_standard_exponential(op, op.shape) / -hlo.log1p(-p))


@rule(aten.cauchy.default, random=True)
def cauchy(op: Op, x: Value, median: Operand, sigma: Operand) -> Value:
    _require_floats(op)
    sigma = _parameter(sigma, lambda sigma: sigma > 0, "cauchy_ expects sigma > 0.0")
    angle = (random_bits.uniform(op, op.shape, hlo.f64) - 0.5) * math.pi
    return hlo.elementwise("tan", angle) * sigma + cast(median, hlo.f64)


@rule(aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default, random=True)
def bernoulli(op: Op, x: Value, p: Operand | None = None) -> Value:
    chance = x if p is None else p
    require(not isinstance(chance, Value) or chance.dtype.is_float, "p is not of real floats")
    chance = cast(chance, hlo.f32)
    hlo.check((chance >= 0) & (chance <= 1), "Expected p_in >= 0 && p_in <= 1 to be true")
    return random_bits.uniform(op, op.shape, hlo.f32) < chance


def _whole_range(dtype: hlo.DType) -> tuple[int, int]:
    """The first and last of the consecutive integers that `dtype` holds."""
    require(not dtype.is_complex and dtype is not hlo.u64, "the result is complex or uint64")
    if dtype.is_float:
        return -(2 ** random_bits.MANTISSA_BITS[dtype]), 2 ** random_bits.MANTISSA_BITS[dtype]
    return int(dtype.lowest), int(dtype.highest)


def _integers(op: Op, low: Dim | Value, high: Dim | Value) -> Value:
    least, most = _whole_range(op.dtype)
    message = "its range is empty, or beyond what the dtype holds"
    if isinstance(low, int) and isinstance(high, int):
        require(least <= low < high <= most + 1, message)
        first, span = hlo.as_value(low, hlo.i64), hlo.as_value(high - low, hlo.u64)
    else:
        first, end = cast(low, hlo.i64), cast(high, hlo.i64)
        hlo.check((first >= least) & (first < end) & (end - 1 <= most), message)
        span = hlo.convert(end - first, hlo.u64)
    return hlo.convert(hlo.remainder(random_bits.bits(op, op.shape), span), hlo.i64) + first


@rule(aten.randint.default, aten.randint.low, random=True)
def randint(op: Op, *arguments: Any) -> Value:
    low, high = (0, *arguments[:-1])[-2:]
    return _integers(op, low, high)


@rule(aten.randint_like.default, aten.randint_like.low_dtype, random=True)
@rule(aten.random.default, aten.random.to, getattr(aten.random, "from"), random=True)
def randint_like(op: Op, x: Value, *limits: Any) -> Value:
    low, high = (0, *(limits or [None]))[-2:]
    return _integers(op, low, _whole_range(op.dtype)[1] + 1 if high is None else high)


@rule(aten.randperm.default, random=True)
def permutation(op: Op, n: Dim) -> Value:
    require(op.dtype.bits == 64 or n <= _whole_range(op.dtype)[1], "the dtype cannot hold n")
    return argsort(random_bits.bits(op, op.shape), 0)


@rule(aten.multinomial.default, random=True)
def multinomial(op: Op, weights: Value, count: Dim, replacement: bool) -> Value:
    require(weights.dtype.is_float and weights.ndim in (1, 2), "it needs rows of floats")
    require(not sizes.same(count, 0) and 0 not in weights.extent[-1:], "there is nothing to draw")
    axis, weights = weights.ndim - 1, cast(weights, hlo.f64)
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    hlo.check(hlo.is_finite(weights) & (weights >= 0), message)
    hlo.check(hlo.reduce_max(weights, [axis]) > 0, "invalid multinomial distribution")
    if not replacement and not sizes.same(count, 1):
        hlo.check(hlo.as_value(count, hlo.i64) <= weights.shape[axis], "too many samples")
        # Without replacement, the smallest values of exponential / weight are a weighted sample.
        times = _standard_exponential(op, weights.shape) / weights
        return hlo.narrow(argsort(times, axis), axis, 0, count)
    # Make the totals monotonic: a tree's rounding must not let a weight of zero be drawn.
    totals = hlo.where(weights > 0, hlo.cumulative(weights, axis, "add"), 0)
    totals = hlo.cumulative(totals, axis, "maximum")
    draws = 1 - random_bits.uniform(op, op.shape, hlo.f64)
    return search(totals, draws * hlo.reduce_max(totals, [axis], keepdim=True), right=False)


@rule(aten.rrelu_with_noise_functional.default, random=True)
def randomized_relu(
    op: Op, x: Value, noise: Value, low: Operand, high: Operand, training: bool, generator: object
) -> tuple[Value, Value]:
    require(generator is None, "it has its own generator")
    _require_floats(op)
    x, low, high = (cast(value, op.dtype.widened) for value in (x, low, high))
    hlo.check(low <= high, "Lower bound should be less than or equal to the upper bound")
    share = random_bits.uniform(op, op.shape, x.dtype) if training else 0.5
    slopes = hlo.where(x <= 0, low + (high - low) * share, 1)
    return x * slopes, slopes if training else noise
