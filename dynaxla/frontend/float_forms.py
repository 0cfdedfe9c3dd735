"""Ops that take a Python float, written so that the float can be a scalar tensor.

Each function has the signature of the torch op that it stands for, and is traced into Dynamo's
graph. `like`, if it is asked for, is an example of the result.
"""

from collections.abc import Callable
from typing import Any

import torch


def _add(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return input + (other if alpha is None else other * alpha)


def _subtract(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return input - (other if alpha is None else other * alpha)


def _subtract_from(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return _subtract(other, input, alpha=alpha)


def _multiply(input: Any, other: Any) -> Any:
    return input * other


def _remainder(input: Any, other: Any) -> Any:
    return input % other


def _floor_divide(input: Any, other: Any) -> Any:
    return input // other


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    return torch.div(input, other, rounding_mode=rounding_mode)


def _power(input: Any, exponent: Any) -> Any:
    return input**exponent


def _add_product(input: Any, tensor1: Any, tensor2: Any, *, value: Any) -> Any:
    return input + value * tensor1 * tensor2


def _add_quotient(input: Any, tensor1: Any, tensor2: Any, *, value: Any) -> Any:
    return input + value * tensor1 / tensor2


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else input.clamp(min=min)
    return input if max is None else input.clamp(max=max)


def _clamp_max(input: Any, max: Any) -> Any:
    return input.clamp(max=max)


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
    return torch.where(input <= min_val, min_val, torch.where(input >= max_val, max_val, input))


def _lerp(input: Any, end: Any, weight: Any) -> Any:
    return torch.lerp(input, end, weight)


def _leaky_relu(input: Any, negative_slope: Any, inplace: bool = False) -> Any:
    return torch.where(input > 0, input, input * negative_slope)


def _elu(input: Any, alpha: Any, inplace: bool = False) -> Any:
    return torch.where(input > 0, input, input.clamp(max=0).expm1() * alpha)


def _threshold(input: Any, threshold: Any, value: Any, inplace: bool = False) -> Any:
    return torch.where(input <= threshold, value, input)


def _masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return input.masked_fill(mask, value)


def _where(condition: Any, input: Any, other: Any) -> Any:
    return torch.where(condition, input, other)


def _full(
    size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, like: Any = None
) -> Any:
    return fill_value.to(like.device).expand(size).clone(memory_format=torch.contiguous_format)


def _new_full(
    input: Any,
    size: Any,
    fill_value: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    like: Any = None,
) -> Any:
    return _full(size, fill_value, like=like)


def _full_like(
    input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, like: Any = None
) -> Any:
    return torch.empty_like(input, dtype=like.dtype, device=like.device).copy_(fill_value)


def _scalar(data: Any, *, dtype: Any = None, device: Any = None, like: Any = None) -> Any:
    return data.to(like.device).clone()


def _fill(input: Any, value: Any) -> Any:
    return torch.empty_like(input).copy_(value)


FORMS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": _subtract,
    "rsub": _subtract_from,
    "mul": _multiply,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _power,
    "addcmul": _add_product,
    "addcdiv": _add_quotient,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _clamp_max,
    "hardtanh": _hardtanh,
    "lerp": _lerp,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "threshold": _threshold,
    "masked_fill": _masked_fill,
    "where": _where,
    "full": _full,
    "new_full": _new_full,
    "full_like": _full_like,
    "fill": _fill,
    "tensor": _scalar,
    "scalar_tensor": _scalar,
}
"""By the name of the ATen op."""
ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "truediv": "div",
    "true_divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "clip": "clamp",
}

SELECTIONS = (
    "masked_fill",
    "where",
    "full",
    "new_full",
    "full_like",
    "fill",
    "tensor",
    "scalar_tensor",
)
"""These do no arithmetic, and some of their tensors are not of the result's dtype."""

_FILLS = ("full", "new_full", "full_like", "fill")
_BOUNDS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "threshold")


def refuses_overflow(name: str, like: torch.Tensor) -> bool:
    """Whether eager raises for a finite float beyond the range of the result's dtype."""
    if like.dtype is torch.float64:
        return False
    count = like.numel()
    is_single = name in _FILLS and isinstance(count, int) and count == 1
    if is_single or name in ("where", "scalar_tensor"):
        # Eager's shortcut for one element does not check the half-precision types.
        return like.dtype is torch.float32
    return name in (*_FILLS, *_BOUNDS, "masked_fill")
