"""Ops that are composed of others here, so that autograd derives their gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from dynaxla.compat import private_use
from dynaxla.compat.operators import aten


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For a device that it does not know, torch would store the scores."""
    mask, three = attn_mask, (query, key, value)
    is_fused = (
        not dropout_p
        and all(x.ndim == 4 and x.dtype is query.dtype and x.is_floating_point() for x in three)
        and all(x.shape[0] == query.shape[0] and x.shape[3] == query.shape[3] for x in three)
        and key.shape[1] == value.shape[1]
        and query.shape[2] * key.shape[2] != 0
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad and not is_causal))
    )
    if not is_fused:
        arguments = *three, mask, dropout_p, is_causal
        return aten.scaled_dot_product_attention.default.decompose(
            *arguments, scale=scale, enable_gqa=enable_gqa
        )
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    return private_use.flash_attention(*three, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    of_input: Tensor, of_hidden: Tensor, cell: Tensor, bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """torch calls this on any device but the CPU. The last result is only a workspace."""
    gates = _biased(of_input, bias) + _biased(of_hidden, hidden_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    of_input: Tensor, of_hidden: Tensor, hidden: Tensor, bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor]:
    x, h = _biased(of_input, bias).chunk(3, 1), _biased(of_hidden, hidden_bias).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return (hidden - new) * update + new, new


KERNELS: dict[str, Any] = {
    "scaled_dot_product_attention": attention,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
    # Otherwise `Module.to` makes new parameters, which unties weights and strands an optimizer.
    "_has_compatible_shallow_copy_type": lambda a, b: a.layout == b.layout,
}
