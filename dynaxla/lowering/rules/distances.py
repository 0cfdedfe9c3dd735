"""Vector norms, and the distances and normalizations that are built on them."""

import math
from collections.abc import Sequence

import numpy as np

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Operand, Value
from dynaxla.ir.sizes import Size
from dynaxla.lowering.arguments import aten, axes_of, shaped
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.promotion import cast, common, literal, rounded
from dynaxla.lowering.storing import fused_sum, stored
from dynaxla.lowering.table import Op, rule


def norm(x: Value, order: Operand, axes: Sequence[int], keepdim: bool = False) -> Value:
    p = int(order) if isinstance(order, Size) else literal(order)
    require(not isinstance(p, complex), "its order is complex")
    require(x.dtype.is_float or x.dtype.is_complex, "its operand is not of floats")
    x = hlo.widen(x)
    if p is None:
        return _norm_of_any_order(x, cast(order, x.dtype.real), axes, keepdim)
    if p == 2:
        return hlo.sqrt(hlo.reduce_sum(hlo.real(x * hlo.conjugate(x)), axes, keepdim))
    x = hlo.absolute(x)
    if p == math.inf:
        return hlo.maximum(hlo.reduce_max(x, axes, keepdim), 0)
    if p == -math.inf:
        return hlo.reduce_min(x, axes, keepdim)
    if p in (0, 1):
        return hlo.reduce_sum(x if p else cast(hlo.ne(x, 0), x.dtype), axes, keepdim)
    return hlo.power(hlo.reduce_sum(hlo.power(x, p), axes, keepdim), 1 / p)


def _norm_of_any_order(x: Value, p: Value, axes: Sequence[int], keepdim: bool) -> Value:
    """For an order that changes between calls."""
    result = hlo.power(hlo.reduce_sum(hlo.power(hlo.absolute(x), p), axes, keepdim), 1 / p)
    for special in (0, math.inf, -math.inf):
        result = hlo.where(hlo.eq(p, special), norm(x, special, axes, keepdim), result)
    return result


@rule(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
@rule(aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(
    op: Op,
    x: Value,
    order: Operand | None,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
) -> Value:
    wide = hlo.c128 if op.dtype is hlo.f64 else hlo.c64
    x = cast(x, wide if x.dtype.is_complex else op.dtype)
    return norm(x, 2 if order is None else order, axes_of(x, dims), keepdim)


@rule(aten.dist.default)
def distance(op: Op, a: Value, b: Value, order: Operand) -> Value:
    difference = cast(a, common(a, b)) - cast(b, common(a, b))
    return norm(difference, order, range(difference.ndim))


def _all_but(x: Value, dim: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != dim % x.ndim]


@rule(aten.renorm.default)
def renorm(op: Op, x: Value, order: Operand, dim: int, limit: Operand) -> Value:
    norms = norm(x, order, _all_but(x, dim), keepdim=True)
    limit = cast(limit, norms.dtype)
    factors = hlo.where(norms > limit, limit / (norms + 1e-7), 1)
    return hlo.widen(x) * rounded(factors, x.dtype)


@rule(aten._weight_norm_interface.default)
def weight_norm(op: Op, v: Value, g: Value, dim: int) -> list[Value | None]:
    norms = norm(v, 2, _all_but(v, dim), keepdim=True)
    return shaped(op, hlo.widen(v) * (hlo.reshape(hlo.widen(g), norms.shape) / norms), norms)


@rule(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    op: Op, grad: Value, v: Value, g: Value, norms: Value, dim: int
) -> list[Value | None]:
    grad, v = hlo.widen(grad), hlo.widen(v)
    along_v = hlo.reduce_sum(grad * v, _all_but(v, dim), keepdim=True)
    g, norms = (hlo.reshape(hlo.widen(value), along_v.shape) for value in (g, norms))
    return shaped(op, (g / norms) * (grad - v * (along_v / (norms * norms))), along_v / norms)


def _sign(x: Value) -> Value:
    """NaN for NaN, as in ATen's kernels for distances."""
    return hlo.where(x > 0, 1, hlo.where(x < 0, -1, x))


def _distance(difference: Value, p: float) -> Value:
    if p == 0:
        return hlo.reduce_sum(_sign(hlo.absolute(difference)), [-1])
    return norm(difference, p, [-1])


def _pull(grad: Value, difference: Value, distances: Value, p: float) -> Value:
    """One pair's share of the gradient, by ATen's formulas, which decide where NaN appears."""
    magnitude = hlo.absolute(difference)
    if p == 1:
        return grad * _sign(difference)
    if p == math.inf:
        return grad * _sign(difference) * (1 - _sign(hlo.absolute(magnitude - distances)))
    ratio = true_divide(magnitude, distances)
    slope = _sign(difference) * (ratio if p == 2 else hlo.power(ratio, p - 1))
    is_flat = hlo.eq(magnitude if p < 1 else distances, 0)
    return hlo.where(is_flat, 0, grad * slope)


def _pulls(grad: Value, a: Value, b: Value, p: float, distances: Value) -> Value:
    """As ``[..., rows of a, features, rows of b]``, so that their sum runs along memory."""
    _require_wide_floats(a, b)
    grad, columns, distances = map(stored, (grad, hlo.move_axis(b, -1, -2), distances))
    difference = hlo.unsqueeze(a, -1) - hlo.unsqueeze(columns, -3)
    return _pull(hlo.unsqueeze(grad, -2), difference, hlo.unsqueeze(distances, -2), p)


def _require_wide_floats(a: Value, b: Value) -> None:
    require(a.dtype is b.dtype and a.dtype in (hlo.f32, hlo.f64), "it needs float32 or float64")


@rule(aten._cdist_forward.default)
def all_distances(op: Op, a: Value, b: Value, p: float, compute_mode: int | None) -> Value:
    _require_wide_floats(a, b)
    difference = hlo.unsqueeze(a, -2) - hlo.unsqueeze(b, -3)
    if p == math.inf:
        # ATen's `cdist` ignores NaN for p = inf, unlike `pdist` and the norms.
        difference = hlo.where(hlo.is_nan(difference), 0, difference)
    return _distance(difference, p)


@rule(aten._cdist_backward.default)
def all_distances_backward(
    op: Op, grad: Value, a: Value, b: Value, p: float, distances: Value
) -> Value:
    if 0 in grad.extent or p == 0:
        return hlo.full(op.shape, 0, op.dtype)
    return fused_sum(_pulls(grad, a, b, p, distances), [-1])


@rule(aten._pdist_forward.default)
def pairwise_distances(op: Op, x: Value, p: float) -> Value:
    _require_wide_floats(x, x)
    first, second = (hlo.constant(rows, hlo.i32) for rows in np.triu_indices(int(x.shape[0]), 1))
    return _distance(hlo.take(x, [first], [0]) - hlo.take(x, [second], [0]), p)


@rule(aten._pdist_backward.default)
def pairwise_distances_backward(op: Op, grad: Value, x: Value, p: float, distances: Value) -> Value:
    if 0 in grad.extent or p == 0:
        return hlo.full(op.shape, 0, op.dtype)
    count = x.shape[0]
    row, column = (hlo.iota([count, count], axis) for axis in (0, 1))
    first, second = hlo.minimum(row, column), hlo.maximum(row, column)
    pair = first * count - ((first * (first + 1)) >> 1) + (second - first - 1)
    grad, distances = (hlo.take(vector, [pair], [0]) for vector in (grad, distances))
    is_self = hlo.unsqueeze(hlo.eq(row, column), 1)
    return fused_sum(hlo.where(is_self, 0, _pulls(grad, x, x, p, distances)), [-1])
