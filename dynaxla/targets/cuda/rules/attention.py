"""Attention as one call of cuDNN, which never stores the scores.

A mask stays with the portable rule, since cuDNN gives NaN for a row that is masked throughout.
"""

import json
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.graph import Type
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.context import settings
from dynaxla.lowering.table import Op, rule

_ROWS = 2
# cuDNN's limits on Ampere, the oldest card with fused attention.
_LONGEST_HEAD, _HEAD_MULTIPLE = 128, 8
# The contracted axes of each product's operands, which are [batch, heads, rows, columns].
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}
_MASK_TYPES = {
    (False, False): "NO_MASK",
    (False, True): "CAUSAL",
    (True, False): "PADDING",
    (True, True): "PADDING_CAUSAL",
}


def _suits(query: Value, key: Value, value: Value, dropout: float, mask: Any, scale: Any) -> bool:
    head = query.shape[-1]
    return (
        settings().fused_attention
        and query.dtype in (hlo.bf16, hlo.f16)
        and all(isinstance(n, int) for x in (query, key, value) for n in (x.shape[1], x.shape[3]))
        and head == value.shape[-1]
        and int(head) <= _LONGEST_HEAD
        and int(head) % _HEAD_MULTIPLE == 0
        # One row, as in decoding, has few scores to store.
        and min(query.extent[_ROWS], key.extent[_ROWS]) > 1
        and dropout == 0
        and mask is None
        and not isinstance(scale, Value)
    )


def _zero_padded(x: Value) -> Value:
    """The whole buffer. Rows of zeros add nothing to any gradient."""
    return hlo.mask(hlo.compact(x, [0, _ROWS]), [0, _ROWS], 0).buffer


def _with_true_sizes(x: Value, like: Sequence[Dim]) -> Value:
    return hlo.narrow(hlo.narrow(x, 0, 0, like[0]), _ROWS, 0, like[_ROWS])


def _configuration(
    query: Value, key: Value, mask_type: str, scale: float, products: dict[str, tuple[int, int]]
) -> str:
    """XLA's CudnnfMHABackendConfig."""
    scores = {
        "element_type": query.dtype.name.upper(),
        "dimensions": [*query.extent[:3], key.extent[_ROWS]],
        "layout": {"minor_to_major": [3, 2, 1, 0]},
        "is_dynamic_dimension": [False] * 4,
    }
    fields = {
        "algorithm": {"algo_id": 0, "math_type": "TENSOR_OP_MATH", "is_cudnn_frontend": True},
        "fmha_scale": scale,
        "intermediate_tensor_shape": scores,
        "is_flash_attention": True,
        "mask_type": mask_type,
        "max_seg_per_batch": 1,
    }
    for name, (left, right) in products.items():
        fields[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, 1],
            "rhs_batch_dimensions": [0, 1],
        }
    return json.dumps({"cudnn_fmha_backend_config": fields})


def _call(
    name: str,
    products: dict[str, tuple[int, int]],
    operands: Sequence[Value],
    results: Sequence[Type],
    causal: bool,
    scale: float | None,
) -> list[Value]:
    """The first operands are the query and the key."""
    query, key = operands[:2]
    buffers = [_zero_padded(x) for x in operands]
    if is_padded := not isinstance(key.shape[_ROWS], int):
        lengths = buffers[0].extent[_ROWS], key.shape[_ROWS]
        buffers += [hlo.full(buffers[0].extent[:1], length, hlo.i32) for length in lengths]
    factor = int(query.shape[-1]) ** -0.5 if scale is None else scale
    mask_type = _MASK_TYPES[is_padded, causal]
    configuration = _configuration(buffers[0], buffers[1], mask_type, factor, products)
    # XLA gives the workspace its size once it has asked cuDNN.
    types = [*results, ([0], hlo.u8)]
    return hlo.custom_call(name, buffers, types, configuration)[:-1]


@rule(aten._scaled_dot_product_flash_attention_for_cpu, target="cuda")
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
    if not _suits(query, key, value, dropout, attn_mask, scale):
        return NotImplemented
    extent = _zero_padded(query).extent
    types = [(extent, query.dtype), (extent[:3], hlo.f32)]
    results = _call("__cudnn$fmhaSoftmax", _FORWARD, [query, key, value], types, causal, scale)
    return [_with_true_sizes(x, query.shape) for x in results]


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, target="cuda")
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
    if not _suits(query, key, value, dropout, attn_mask, scale):
        return NotImplemented
    inputs = [query, key, value]
    operands = [*inputs, logsumexp, grad, output]
    types = [(_zero_padded(x).extent, x.dtype) for x in inputs]
    grads = _call("__cudnn$fmhaSoftmaxBackward", _BACKWARD, operands, types, causal, scale)
    return [_with_true_sizes(x, like.shape) for x, like in zip(grads, inputs, strict=True)]
