"""Attention in our own kernels, which read queries, keys and values where they lie."""

import math
from collections.abc import Callable
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.shapes import is_spread
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.kernels.attention import plans
from dynaxla.kernels.attention.heads import WIDEST, Sizes, Strides
from dynaxla.kernels.formats import FORMATS
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.storing import stored
from dynaxla.lowering.table import Op, rule
from dynaxla.targets.cpu import kernel_calls
from dynaxla.targets.cpu.rules import writes

# Between [batch, heads, positions, ...], and the kernels' results with the positions first.
_SWAPPED = (0, 2, 1, 3)
# With this many queries, it pays to copy the operands so that a head is whole vectors.
_QUERIES_WORTH_WIDENING = 64


def _fits(query: Value, key: Value, value: Value, mask: Value | None) -> bool:
    """A kernel checks nothing, so anything unusual is left to the portable rule."""
    (batch, heads, _, width), tile = query.shape, kernel_calls.tile()
    return (
        tile is not None
        and isinstance(width, int)
        and width <= WIDEST
        and (width % tile.lanes == 0 or query.extent[2] >= _QUERIES_WORTH_WIDENING)
        and query.dtype is key.dtype is value.dtype in (hlo.f32, hlo.bf16, hlo.f16)
        and (mask is None or mask.dtype in (hlo.f32, query.dtype))
        and 0 not in query.extent + key.extent
        and sizes.same_shape(key.shape, value.shape)
        and sizes.same_shape([key.shape[0], key.shape[3]], [batch, width])
        and isinstance(heads, int)
        and isinstance(key.shape[1], int)
        and heads % key.shape[1] == 0
    )


def _in_place(x: Value) -> tuple[Value, Strides]:
    """The buffer behind `x`, whose last axis must be minor. Axes of length one broadcast."""
    order = hlo.physical_order([x])
    order = order if order and order[3] == 3 else [0, 1, 2, 3]
    buffer = hlo.transpose(x, order)
    steps = [math.prod(buffer.extent[order.index(axis) + 1 :]) for axis in range(3)]
    return stored(buffer), Strides(*(s * (n > 1) for s, n in zip(steps, x.extent, strict=False)))


def _new_row_apart(cache: Value) -> tuple[Value, Value, Value | int]:
    """Or else XLA would copy a static cache, to write one row into it."""
    if not (found := writes.without_row(cache, 2)):
        return cache, hlo.constant(0, hlo.f32), -1
    before, position, row = found
    return before, row, position


class _Call:
    def __init__(
        self, query: Value, key: Value, value: Value, mask: Value | None, causal: bool, scale: Any
    ) -> None:
        tile = kernel_calls.tile()
        assert tile is not None
        self.lanes, self.width = tile.lanes, int(query.shape[3])
        query, key, value = (hlo.compact(self.widened(x), [2]) for x in (query, key, value))
        self.shape = batch, heads, queries, width = query.shape
        self.key_shape = batch, *key.shape[1:]
        key, value = (hlo.align(x, self.key_shape) for x in (key, value))
        keys, factor = key.shape[2], 1 / math.sqrt(self.width) if scale is None else scale
        self.variant = tile, FORMATS[query.dtype.name], int(width), mask is not None
        mask = self._whole_vectors(mask)
        (key, new_key, key_at), (value, new_value, value_at) = map(_new_row_apart, (key, value))
        buffers, strides = zip(*map(_in_place, (query, key, value, mask)), strict=True)
        self.operands = [hlo.as_value(factor, hlo.f32), *buffers, new_key, new_value]
        self.sizes = Sizes(
            batch=kernel_calls.prefix(batch),
            heads=heads,
            heads_per_key=heads // key.shape[1],
            queries=kernel_calls.prefix(queries),
            query_extent=query.extent[2],
            # The true size is needed here, and `kernel_calls.prefix` may give the padded one.
            keys=keys,
            key_extent=key.extent[2],
            is_causal=int(causal),
            new_key=key_at,
            new_value=value_at,
            **dict(zip(("query", "key", "value", "mask"), strides, strict=True)),
        )

    def widened(self, x: Value) -> Value:
        """With zeros, which change no score."""
        return hlo.pad(x, 0, [(0, 0)] * 3 + [(0, -self.width % self.lanes)])

    def narrowed(self, x: Value) -> Value:
        return hlo.narrow(x, 3, 0, self.width)

    def _whole_vectors(self, mask: Value | None) -> Value:
        if mask is None:
            return hlo.full([1, 1, 1, 1], 0, hlo.f32)
        # An expanded mask is not stored at its full size.
        for axis in [axis for axis in range(mask.ndim - 1) if is_spread(mask, axis)]:
            mask = hlo.narrow(mask, axis, 0, 1)
        own = [1] * (4 - mask.ndim) + list(mask.shape)
        shape = [
            1 if sizes.same(n, 1) else full for n, full in zip(own[:3], self.shape, strict=False)
        ]
        shape.append(self.key_shape[2])
        mask = hlo.align(hlo.broadcast_to(hlo.convert(mask, hlo.f32), shape), shape).buffer
        return hlo.pad(mask, 0, [(0, 0)] * 3 + [(0, -mask.extent[3] % self.lanes)])

    def run(self, plan: Callable[..., plans.Plan], *shapes: tuple[Dim, ...]) -> list[Value]:
        kernel, planned = plan(*self.variant, hlo.capacity(self.shape[0]), self.sizes)
        types = [([shape[axis] for axis in _SWAPPED], hlo.f32) for shape in shapes]
        results = kernel_calls.call(kernel, planned, self.operands, *types)
        return [hlo.transpose(result, _SWAPPED) for result in results]


@rule(aten._scaled_dot_product_flash_attention_for_cpu, target="cpu")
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
) -> Any:
    if dropout or not _fits(query, key, value, attn_mask):
        return NotImplemented
    call = _Call(query, key, value, attn_mask, causal, scale)
    output, statistics = call.run(plans.forward, call.shape, (*call.shape[:3], 2))
    peak, total = (hlo.squeeze(hlo.narrow(statistics, 3, part, 1), 3) for part in (0, 1))
    return call.narrowed(output), peak + hlo.log(total)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, target="cpu")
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
) -> Any:
    if dropout or grad.dtype is not query.dtype or not _fits(query, key, value, attn_mask):
        return NotImplemented
    call = _Call(query, key, value, attn_mask, causal, scale)
    (batch, heads, queries, width), (_, key_heads, keys, _) = call.shape, call.key_shape
    grad, output = (hlo.align(call.widened(x), call.shape) for x in (grad, output))
    expected = hlo.reduce_sum(hlo.widen(grad) * hlo.widen(output), [3])
    statistics = hlo.stack(
        [hlo.convert(hlo.align(logsumexp, call.shape[:3]), hlo.f32), expected], 3
    )
    grad, strides = _in_place(grad)
    call.sizes = call.sizes._replace(grad=strides)
    call.operands += [
        grad,
        hlo.align(hlo.transpose(statistics, _SWAPPED), [batch, queries, heads, 2]),
    ]
    each = batch, heads, keys, width
    grad_query, *shared = call.run(plans.backward, call.shape, each, each)
    if heads != key_heads:
        split = [batch, keys, key_heads, heads // key_heads, width]
        shared = [hlo.reshape(hlo.transpose(x, _SWAPPED), split) for x in shared]
        shared = [hlo.transpose(hlo.reduce_sum(x, [3]), _SWAPPED) for x in shared]
    return [call.narrowed(x) for x in (grad_query, *shared)]
