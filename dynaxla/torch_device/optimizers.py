"""Fused optimizers and `GradScaler`, as ``_foreach`` ops. On the host they would move all state."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from dynaxla.compat.operators import aten
from dynaxla.targets import HOST

Tensors = list[Tensor]


def _unless_skipped(update: Callable[..., None]) -> Callable[..., None]:
    def step(
        weights: Tensors,
        gradients: Tensors,
        *state: Tensors,
        lr: Any,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **settings: Any,
    ) -> None:
        if found_inf is not None and found_inf.item():
            return
        if grad_scale is not None:
            aten._foreach_div_.Scalar(gradients, grad_scale.item())
        update(weights, gradients, *state, lr=float(lr), foreach=True, **settings)

    return step


def _one_less(steps: Sequence[Tensor]) -> Tensors:
    """A fused op finds them counted already, and the other forms count for themselves."""
    return [torch.tensor(step.item() - 1, device=HOST) for step in steps]


def _adam(*lists: Any, **settings: Any) -> None:
    *others, steps = lists
    arguments: list[Any] = [*others, _one_less(steps)]
    adam(*arguments, **settings)


def _adagrad(weights: Any, gradients: Any, sums: Any, steps: Any, **settings: Any) -> None:
    adagrad(weights, gradients, sums, _one_less(steps), **settings)


def _sgd(weights: Any, gradients: Any, momenta: Any, is_first_step: bool, **settings: Any) -> None:
    is_blank = is_first_step or not momenta
    buffers: Any = [None] * len(weights) if is_blank else momenta
    sgd(weights, gradients, buffers, **settings)
    if is_blank and momenta:
        aten._foreach_copy_.default(momenta, buffers)


def _unscale(gradients: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    if gradients := [gradient for gradient in gradients if gradient.numel()]:
        largest = torch.stack(aten._foreach_norm.Scalar(gradients, math.inf))
        found_inf.masked_fill_(~largest.isfinite().all(), 1.0)
        aten._foreach_mul_.Tensor(gradients, inverse_scale.reshape(()))


_UPDATES: dict[Any, Callable[..., None]] = {
    aten._fused_adam_: _adam,
    aten._fused_adamw_: functools.partial(_adam, decoupled_weight_decay=True),
    aten._fused_adagrad_: _adagrad,
    aten._fused_sgd_: _sgd,
}
KERNELS: dict[Any, Callable[..., None]] = {
    op: _unless_skipped(update)
    for packet, update in _UPDATES.items()
    for op in (packet.default, packet.tensor_lr)
}
KERNELS[aten._amp_foreach_non_finite_check_and_unscale_.default] = _unscale
