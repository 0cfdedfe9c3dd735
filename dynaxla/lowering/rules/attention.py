"""Scaled dot-product attention, as one unit, forward and backward.

Below the two rules, whatever has a row for each query is
``[batch, key heads, queries' heads for each, queries, ...]``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import below_maximum
from dynaxla.lowering.rules.matmul import contract
from dynaxla.lowering.table import Op, rule

QUERIES = 3

Step = Callable[[Callable[[Value], Value], Value, Value, Value], Sequence[Value]]
"""Its arguments: a function that cuts out the block's rows; the block's scores, keys and values."""


def _grouped(x: Value, heads: sizes.Dim) -> Value:
    """Split the heads. Padded queries become ordinary rows of zeros, which add no gradient."""
    x = hlo.reshape(x, [x.shape[0], heads, x.shape[1] // heads, *x.shape[2:]])
    x = hlo.mask(hlo.compact(x, [QUERIES]), [QUERIES], 0)
    return x.labelled(hlo.replaced(x.shape, QUERIES, x.extent[QUERIES]))


def _ungrouped(x: Value, shape: Sequence[sizes.Dim]) -> Value:
    return hlo.reshape(hlo.narrow(x, QUERIES, 0, shape[2]), shape)


def _grouped_mask(mask: Value, query: Value, key: Value) -> Value:
    """Group a mask's heads. It is not broadcast, or a loop would store it at the full size."""
    own = [1] * (query.ndim - mask.ndim) + list(mask.shape)
    shape = [1 if sizes.same(n, 1) else full for n, full in zip(own[:3], query.shape, strict=False)]
    mask = hlo.broadcast_to(mask, [*shape, key.shape[2]])
    return _grouped(mask, 1 if sizes.same(shape[1], 1) else key.shape[1])


def cut(x: Value, axis: int, start: int | Value, length: int) -> Value:
    return x if sizes.same(x.shape[axis], 1) else hlo.narrow(x, axis, start, length)


@dataclass
class Attention:
    query: Value
    key: Value
    value: Value
    mask: Value | None
    causal: bool
    scale: Value
    part: Callable[[Value], Value] = lambda x: x
    """Cuts these batch entries and heads out of a value that has them all."""

    @staticmethod
    def of(
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None,
        causal: bool,
        scale: float | None,
    ) -> "Attention":
        mask = None if mask is None else _grouped_mask(mask, query, key)
        if scale is None and isinstance(head := query.shape[-1], int) and head:
            scale = 1 / math.sqrt(head)
        factor = 1 / hlo.sqrt(hlo.as_value(query.shape[-1], hlo.f64)) if scale is None else scale
        factor = hlo.as_value(factor, query.dtype.widened)
        return Attention(_grouped(query, key.shape[1]), key, value, mask, causal, factor)

    def block(
        self, step: Step, start: int | Value, length: int, key: Value, value: Value
    ) -> Sequence[Value]:
        def rows(x: Value) -> Value:
            return cut(x, QUERIES, start, length)

        scores = contract("bhgqd,bhkd->bhgqk", rows(self.query), key) * self.scale
        if self.mask is not None:
            mask = hlo.narrow(rows(self.mask), 4, 0, key.shape[2])
            scores = scores + hlo.convert(mask, scores.dtype)
        if self.causal:
            position = hlo.iota(scores.shape, QUERIES, hlo.i32) + hlo.as_value(start, hlo.i32)
            scores = hlo.where(hlo.iota(scores.shape, 4, hlo.i32) <= position, scores, -math.inf)
        return step(lambda x: rows(self.part(x)), scores, key, value)


@hlo.overridable
def run(whole: Attention, step: Step, per_query: int) -> Sequence[Value]:
    """Apply `step` to all scores.

    A target that works in blocks joins the first `per_query` results of each, and adds up the rest.
    """
    queries = whole.query.extent[QUERIES]
    return whole.block(step, 0, queries, whole.key, whole.value)


@hlo.overridable
def as_factor(x: Value, other: Value) -> Value:
    """`x` for a product with `other`. Matrix units want both in the narrow type."""
    return hlo.convert(x, other.dtype)


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    op: Op,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value]:
    require(dropout == 0, "this kernel has no dropout")

    def step(rows: object, scores: Value, key: Value, value: Value) -> list[Value]:
        peak = hlo.reduce_max(scores, [4], keepdim=True)
        # A row that is masked throughout gives zeros.
        blind = hlo.eq(peak, -math.inf)
        peak = hlo.where(blind, 0, peak)
        weights = hlo.exp(below_maximum(scores, peak))
        total = hlo.where(blind, 1, hlo.reduce_sum(weights, [4], keepdim=True))
        # Dividing after the second product touches fewer elements.
        output = contract("bhgqk,bhkd->bhgqd", as_factor(weights, value), value) * (1 / total)
        return [output, hlo.squeeze(peak + hlo.log(total), 4)]

    output, logsumexp = run(Attention.of(query, key, value, attn_mask, causal, scale), step, 2)
    return _ungrouped(output, op.shape), _ungrouped(logsumexp, query.shape[:-1])


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    op: Op,
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    logsumexp: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value, Value]:
    require(dropout == 0, "this kernel has no dropout")
    whole = Attention.of(query, key, value, attn_mask, causal, scale)
    grad, output, logsumexp = (_grouped(x, key.shape[1]) for x in (grad, output, logsumexp))
    logsumexp = hlo.unsqueeze(logsumexp, -1)
    expected = hlo.reduce_sum(hlo.widen(grad) * hlo.widen(output), [4], keepdim=True)

    def step(
        rows: Callable[[Value], Value], scores: Value, key: Value, value: Value
    ) -> list[Value]:
        weights = hlo.exp(below_maximum(scores, rows(logsumexp)))
        grad_weights = contract("bhgqd,bhkd->bhgqk", rows(grad), value)
        grad_scores = as_factor(weights * (grad_weights - rows(expected)) * whole.scale, key)
        # With the small operand on the left, neither large one has to be transposed.
        return [
            contract("bhgqk,bhkd->bhgqd", grad_scores, key),
            contract("bhgqd,bhgqk->bhkd", rows(whole.query), grad_scores),
            contract("bhgqd,bhgqk->bhkd", rows(grad), as_factor(weights, grad)),
        ]

    grad_query, grad_key, grad_value = run(whole, step, 1)
    return _ungrouped(grad_query, query.shape), grad_key, grad_value
