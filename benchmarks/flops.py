"""Count the floating-point operations of matmuls, convolutions and attention."""

import math

import torch
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


def _attention(query, key, value, dropout=0.0, is_causal=False, **_):
    whole = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return whole // 2 if is_causal else whole


def _attention_backward(grad, query, key, value, out, logsumexp, dropout, is_causal, **_):
    return 2 * _attention(query, key, value, dropout, is_causal)


def _integer_matmul(left, right, **_):
    return 2 * math.prod(left) * right[-1]


def _convolution_backward(grad, image, weight, *rest, **_):
    wanted = rest[-1]
    return 2 * math.prod(grad) * math.prod(weight[1:]) * sum(wanted[:2])


# torch's counter knows no attention on the CPU, and ignores groups in a weight's gradient.
_FORMULAS = {
    aten._int_mm: _integer_matmul,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten.convolution_backward: _convolution_backward,
}


def counter() -> FlopCounterMode:
    return FlopCounterMode(display=False, custom_mapping=_FORMULAS)
