"""Importing this tells autograd the gradients of the fused losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dynaxla.lowering.fused_ops import cross_entropy_backward, linear_cross_entropy_backward, ops


def _backward_op(reference: Any) -> Any:
    """Grad mode is on during backward only if that is to be differentiated in its turn."""
    return reference if torch.is_grad_enabled() else getattr(ops, reference.__name__)


def _save_logits(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, target, weight, ctx.reduction, ctx.ignore_index = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(logits, target, weight, *output[1:])


def _logits_gradient(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, weight, *saved = ctx.saved_tensors
    loss = target, weight, ctx.reduction, ctx.ignore_index
    return _backward_op(cross_entropy_backward)(grad, logits, *loss, *saved), *[None] * 4


def _save_gradients(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:6], *output[1:])


def _scaled_gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved, backward = ctx.saved_tensors, _backward_op(linear_cross_entropy_backward)
    gradients = backward(grad, *saved[:6], *ctx.settings, list(saved[6:]))
    pairs = zip(gradients, ctx.settings[-1], strict=True)
    return *(g.to(saved[0].dtype) if want else None for g, want in pairs), *[None] * 7


for _op, _backward, _save in (
    (ops.cross_entropy.default, _logits_gradient, _save_logits),
    (ops.linear_cross_entropy.default, _scaled_gradients, _save_gradients),
):
    torch.library.register_autograd(_op, _backward, setup_context=_save)
