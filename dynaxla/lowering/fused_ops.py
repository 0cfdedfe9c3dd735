"""Ops of our own that stand for several of torch's, and their references in ATen.

The references serve errors, `verify` and whatever else runs a Plan without XLA. Those of the
backward ops are differentiable, and so also serve ``create_graph=True``.
"""

from typing import Any

import torch
from torch import Tensor

from dynaxla.compat.operators import aten

NAMESPACE = "dynaxla_fused"

_library = torch.library.Library(NAMESPACE, "DEF")
_LOSS = "Tensor target, Tensor? weight, int reduction, SymInt ignore_index"
_library.define(f"cross_entropy(Tensor logits, {_LOSS}) -> (Tensor, Tensor, Tensor, Tensor)")
_library.define(
    f"cross_entropy_backward(Tensor grad, Tensor logits, {_LOSS}, Tensor total_weight, "
    "Tensor peak, Tensor log_total) -> Tensor"
)
_LINEAR = f"Tensor x, Tensor matrix, Tensor? bias, Tensor? is_read, {_LOSS}, ScalarType dtype"
_library.define(
    f"linear_cross_entropy({_LINEAR}, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    f"linear_cross_entropy_backward(Tensor grad, {_LINEAR}, bool[3] wanted, Tensor[] unscaled) "
    "-> (Tensor, Tensor, Tensor)"
)
ops = getattr(torch.ops, NAMESPACE)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cross_entropy(logits: Tensor, *loss: Any) -> tuple[Tensor, ...]:
    """The loss, its total weight, and the two terms that turn each row into log-probabilities."""
    peak = _wide(logits).amax(1, keepdim=True)
    log_total = (logits - peak).exp().sum(1, keepdim=True).log()
    return *aten.nll_loss_forward(logits.log_softmax(1), *loss), peak, log_total


def cross_entropy_backward(grad: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    *loss, _peak, _log_total = rest
    log_probabilities = logits.log_softmax(1)
    grad = aten.nll_loss_backward(grad, log_probabilities, *loss)
    return aten._log_softmax_backward_data(grad, log_probabilities, 1, logits.dtype)


def _logits(x: Tensor, matrix: Tensor, bias: Tensor | None, is_read: Tensor | None) -> Tensor:
    """`is_read` is false for the rows that the program sliced away. Their targets are ignored."""
    logits = torch.nn.functional.linear(x, matrix, bias)
    return logits if is_read is None else logits.where(is_read[:, None], 0)


def linear_cross_entropy(*operands: Any) -> tuple[Tensor, ...]:
    """The loss, and its gradients by the first three operands; empty where they are not wanted.

    With those known, backward only scales them, and needs no logits.
    """
    *loss, dtype, _wanted = operands[4:]
    value = cross_entropy(_logits(*operands[:4]).to(dtype), *loss)[0]
    return value, *linear_cross_entropy_backward(torch.ones_like(value), *operands, [])


def linear_cross_entropy_backward(grad: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    x, matrix, bias, is_read, *loss, dtype, wanted, _unscaled = operands
    logits = _logits(x, matrix, bias, is_read).to(dtype)
    _, *saved = cross_entropy(logits.detach(), *loss)
    grad = _wide(cross_entropy_backward(grad, logits, *loss, *saved))
    gradients = grad @ _wide(matrix), grad.t() @ _wide(x), grad.sum(0)
    return tuple(g if want else g.new_empty(0) for g, want in zip(gradients, wanted, strict=True))


for _reference in (
    cross_entropy,
    cross_entropy_backward,
    linear_cross_entropy,
    linear_cross_entropy_backward,
):
    _library.impl(_reference.__name__, _reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{_reference.__name__}", _reference, lib=_library)
