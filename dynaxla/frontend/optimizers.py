"""The steps of `torch.optim` as eager computes them, for Dynamo to trace.

Left to itself, Dynamo keeps ``fused=True`` steps out of graphs. For the others it takes the
``capturable`` form, which corrects the bias in float32 and, in Adam, divides by the learning rate.
Here, as in eager, all that is a Python float is worked out in float64.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dynaxla.compat.optimizers import Step, substitute_steps
from dynaxla.lowering.arguments import aten

Tensors = Sequence[Tensor]
Settings = dict[str, Any]
Update = Callable[..., list[Tensor]]
"""From a position, a parameter, its gradient and its states to the new parameter and states."""
_GRADIENTS = 1


def _double(number: Any) -> Tensor:
    """A float that changes stays an operand of this product."""
    return (torch.ones((), dtype=torch.float64) * number).reshape(())


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _updated(update: Update, lists: Sequence[Tensors], settings: Settings) -> list[list[Tensor]]:
    """For each parameter: its new value, its unscaled gradient, and its new states."""
    grad_scale, found_inf, rows = settings.get("grad_scale"), settings.get("found_inf"), []
    for position, old in enumerate(zip(*lists, strict=True)):
        x, grad, *states = [x.float() if x.dtype.itemsize < 4 else x for x in old]
        grad = grad if grad_scale is None else grad / grad_scale.reshape(())
        x, *states = update(position, x, -grad if settings["maximize"] else grad, *states)
        pairs = list(zip(old, [x, grad, *states], strict=True))
        if found_inf is not None:
            pairs = [(a, torch.where(found_inf.reshape(()) == 1, a, b)) for a, b in pairs]
        rows.append([_cast(b, a.dtype) for a, b in pairs])
    return rows


def _apply(update: Update, lists: Sequence[Tensors], steps: Tensors, settings: Settings) -> None:
    for step in steps:
        step.add_(1)
    for position, row in enumerate(_updated(update, lists, settings)):
        for column, new in enumerate(row):
            if column != _GRADIENTS or settings["grad_scale"] is not None:
                lists[column][position].copy_(new)
    if settings["found_inf"] is not None:
        for step in steps:
            step.sub_(settings["found_inf"].reshape(()))


def _adam_update(
    steps: Tensors, rounds_like: Tensors | None, decoupled: bool, settings: Settings
) -> Update:
    """Unfused, each op rounds its result to the dtype of its tensor in `rounds_like`."""
    rate, first, second, decay, eps = [
        _double(settings[name]) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")
    ]
    kept, first_share, second_share = 1 - rate * decay, 1 - first, 1 - second
    decays = settings["weight_decay"] != 0

    def update(position: int, x: Tensor, grad: Tensor, *states: Tensor) -> list[Tensor]:
        wide = x.dtype
        narrow = wide if rounds_like is None else rounds_like[position].dtype

        def rounded(value: Tensor) -> Tensor:
            return _cast(_cast(value, narrow), wide)

        if decays:
            if decoupled:
                x = rounded(x * kept)
            else:
                grad = rounded(grad + x * rounded(decay))
        mean = rounded(torch.lerp(states[0], grad, first_share.to(wide)))
        square = rounded(rounded(states[1] * second) + grad * second_share * grad)
        peaks = [torch.maximum(peak, square) for peak in states[2:]]
        count = steps[position].double()
        size, correction = rate / (1 - first**count), (1 - second**count).sqrt()
        root = rounded((peaks[0] if peaks else square).sqrt())
        denominator = rounded(rounded(root / correction) + rounded(eps))
        return [x - mean * size / denominator, mean, square, *peaks]

    return update


def _adam(_: Step, *args: Tensors, is_fused: bool = False, **settings: Any) -> None:
    *lists, peaks, steps = args
    lists = [*lists, peaks] if settings["amsgrad"] else lists
    lists = [[torch.view_as_real(x) if x.is_complex() else x for x in xs] for xs in lists]
    decoupled = settings["decoupled_weight_decay"]
    update = _adam_update(steps, None if is_fused else lists[0], decoupled, settings)
    _apply(update, lists, steps, settings)


def _fused_adam(step: Step, *args: Tensors, **settings: Any) -> None:
    _adam(step, *args, is_fused=True, **settings)


def _adam_kernel(decoupled: bool, *args: Tensors, **settings: Any) -> tuple[list[Tensor], ...]:
    """The op itself, once AOTAutograd has made it functional: it gives each list anew."""
    *lists, peaks, steps = args
    lists = [*lists, peaks] if settings["amsgrad"] else lists
    rows = _updated(_adam_update(steps, None, decoupled, settings), lists, settings)
    return (*map(list, zip(*rows, strict=True)), [peak.clone() for peak in peaks])[:5]


def _decayed(grad: Tensor, x: Tensor, weight_decay: Any) -> Tensor:
    return grad + x * weight_decay if weight_decay != 0 else grad


def _fused_sgd(
    _: Step, parameters: Tensors, grads: Tensors, buffers: list[Any], **settings: Any
) -> None:
    rate, momentum = _double(settings["lr"]), settings["momentum"]
    is_first = momentum != 0 and all(buffer is None for buffer in buffers)
    if is_first:
        buffers[:] = [torch.zeros_like(grad) for grad in grads]

    def update(position: int, x: Tensor, grad: Tensor, *states: Tensor) -> list[Tensor]:
        grad = _decayed(grad, x, settings["weight_decay"])
        if not states:
            return [x - grad * rate]
        buffer = grad if is_first else states[0] * momentum + grad * (1 - settings["dampening"])
        return [x - (grad + buffer * momentum if settings["nesterov"] else buffer) * rate, buffer]

    lists = [parameters, grads, buffers] if momentum != 0 else [parameters, grads]
    _apply(update, lists, [], settings)


def _fused_adagrad(_: Step, *args: Any, **settings: Any) -> None:
    *lists, steps = args
    rate, slowing = _double(settings["lr"]), _double(settings["lr_decay"])

    def update(position: int, x: Tensor, grad: Tensor, total: Tensor) -> list[Tensor]:
        grad = _decayed(grad, x, settings["weight_decay"])
        total, size = total + grad * grad, rate / (1 + (steps[position].double() - 1) * slowing)
        return [x - grad * size / (total.sqrt() + settings["eps"]), total]

    _apply(update, lists, steps, settings)


def _counting_in_double(step: Step, *args: Any, **settings: Any) -> None:
    """torch's own step, whose last list counts the steps and sets the precision of its factors."""
    *lists, counts = args
    wide = [count.to(torch.float64, copy=True) for count in counts]
    step(*lists, wide, **settings)
    for count, new in zip(counts, wide, strict=True):
        count.copy_(new)


DECOMPOSITIONS = {
    aten._fused_adam.default: functools.partial(_adam_kernel, False),
    aten._fused_adamw.default: functools.partial(_adam_kernel, True),
}


def install() -> None:
    steps: dict[tuple[str, str], Step] = {
        ("adam", "fused"): _fused_adam,
        ("sgd", "fused"): _fused_sgd,
        ("adagrad", "fused"): _fused_adagrad,
    }
    for variant in ("single_tensor", "multi_tensor"):
        steps["adam", variant] = _adam
        steps |= {(name, variant): _counting_in_double for name in ("adamax", "nadam", "radam")}
    substitute_steps(steps)
