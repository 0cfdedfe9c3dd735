"""The attention ops that torch chooses for CUDA tensors: flash, memory-efficient and cuDNN's.

Each is the CPU's op with other by-products, so it is lowered as that one. The logsumexp has the
form that the op's own backward kernel reads, for that may run in ATen.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.compat.operators import operator_of
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.table import Op, apply_rule, rule

Maybe = Value | None

_FORWARD = operator_of(aten._scaled_dot_product_flash_attention_for_cpu.default)
_BACKWARD = operator_of(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
_ROWS = 2


def _require_plain(query: Value, dropout: float) -> None:
    require(dropout == 0, "ATen's kernel draws its dropout without storing the scores")
    require(query.ndim == 4, "its operands are not [batch, heads, rows, columns]")


def _forward(
    op: Op, inputs: Sequence[Value], mask: Maybe, dropout: float, causal: bool, scale: float | None
) -> list[Maybe]:
    _require_plain(inputs[0], dropout)
    plain = dataclasses.replace(op, operator=_FORWARD, results=op.results[:2], operands=())
    keywords = {"attn_mask": mask, "scale": scale}
    output, logsumexp = apply_rule(plain, [*inputs, 0.0, causal], keywords)
    # What is left are seeds and offsets, which only dropout and nested tensors read.
    zeros = [r and hlo.full(r.shape, 0, r.dtype) for r in op.results[2:]]
    traced = op.results[1]
    return [output, traced and _as_stored(logsumexp, traced.shape), *zeros]  # type: ignore[list-item]


def _as_stored(logsumexp: Value, shape: Sequence[Dim]) -> Value:
    """cuDNN's has a last axis of one. The efficient kernel's rows are a multiple of 32, or none."""
    if len(shape) > logsumexp.ndim or sizes.same(shape[_ROWS], 0):
        return hlo.reshape(logsumexp, shape)
    extra = shape[_ROWS] - logsumexp.shape[_ROWS]
    return hlo.pad(logsumexp, math.inf, [(0, 0), (0, 0), (0, extra)])


def _backward(
    op: Op,
    tensors: Sequence[Value],
    logsumexp: Value,
    mask: Maybe,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> list[Value]:
    """`tensors` are the gradient, query, key, value and output."""
    query = tensors[1]
    _require_plain(query, dropout)
    logsumexp = hlo.narrow(
        hlo.reshape(logsumexp, logsumexp.shape[:3]), _ROWS, 0, query.shape[_ROWS]
    )
    plain = dataclasses.replace(op, operator=_BACKWARD, results=op.results[:3], operands=())
    keywords = {"attn_mask": mask, "scale": scale}
    return list(apply_rule(plain, [*tensors, logsumexp, 0.0, causal], keywords))


def _require_square(query: Value, key: Value, causal: bool) -> None:
    is_square = sizes.same(query.shape[_ROWS], key.shape[_ROWS])
    require(is_square or not causal, "flash attention aligns its causal mask with the last key")


@rule(aten._scaled_dot_product_flash_attention.default)
def flash(
    op: Op,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    debug: bool,
    *,
    scale: float | None,
) -> list[Maybe]:
    require(not debug, "it returns the kernel's debug mask")
    _require_square(query, key, causal)
    return _forward(op, [query, key, value], None, dropout, causal, scale)


@rule(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(op: Op, *args: Any, scale: float | None) -> list[Value]:
    logsumexp, (dropout, causal) = args[5], args[10:12]
    _require_square(args[1], args[2], causal)
    return _backward(op, args[:5], logsumexp, None, dropout, causal, scale)


@rule(aten._scaled_dot_product_efficient_attention.default)
def efficient(op: Op, *args: Any, scale: float | None) -> list[Maybe]:
    *inputs, mask, _, dropout, causal = args
    return _forward(op, inputs, mask, dropout, causal, scale)


@rule(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(op: Op, *args: Any, scale: float | None) -> list[Maybe]:
    *tensors, mask, output, logsumexp, _, _, dropout, wanted, causal = args
    require(mask is None or not wanted[3], "its mask needs a gradient")
    return [*_backward(op, [*tensors, output], logsumexp, mask, dropout, causal, scale), None]


@rule(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(op: Op, *args: Any, scale: float | None) -> list[Maybe]:
    *inputs, mask, _, dropout, causal, debug = args
    require(not debug, "it returns the kernel's debug mask")
    return _forward(op, inputs, mask, dropout, causal, scale)


@rule(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(op: Op, *args: Any, scale: float | None) -> list[Value]:
    logsumexp, mask, (dropout, causal) = args[5], args[8], args[13:15]
    return _backward(op, args[:5], logsumexp, mask, dropout, causal, scale)
