"""Run a random op in ATen from its seed, and leave the generators that threads share alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import targets
from dynaxla.compat.operators import Operator, aten, operator_of, overloads
from dynaxla.ir.plan import Node
from dynaxla.runtime import random_bits

_UNIFORM = (aten.rand.default, aten.rand_like.default)
_BERNOULLI = (aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default)
_REAL_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def draws_as_xla(node: Node) -> bool:
    """Whether `with_own_generator` gives this node the numbers that its rule would."""
    if node.op.function in _UNIFORM:
        return node.results[0].tensor.dtype in _REAL_FLOATS
    return node.op.function in (aten.native_dropout.default, *_BERNOULLI)


def _dropout(
    x: torch.Tensor, p: float, train: bool | None, *, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    draws = random_bits.uniform(seed, x.shape, torch.float32, x.device)
    kept = torch.empty_like(x, dtype=torch.bool).copy_(draws >= p)
    factor = kept.to(torch.promote_types(x.dtype, torch.float32)) * (0 if p == 1 else 1 / (1 - p))
    return torch.empty_like(x).copy_(x * factor), kept


def _redrawn(op: Operator, drawn: torch.Tensor, seed: int, args: Any, kwargs: Any) -> torch.Tensor:
    """ATen has checked the arguments and laid out the result. This gives it XLA's values."""
    if op.function in _UNIFORM and drawn.dtype in _REAL_FLOATS:
        return drawn.copy_(random_bits.uniform(seed, drawn.shape, drawn.dtype, drawn.device))
    if op.function in _BERNOULLI:
        p = torch.as_tensor(kwargs.get("p", args[-1]), dtype=torch.float32, device=drawn.device)
        return drawn.copy_(random_bits.uniform(seed, drawn.shape, p.dtype, drawn.device) < p)
    return drawn


def _taking_generator(op: Operator) -> Callable[..., Any] | None:
    """The overload that has the same parameters, and a generator."""
    own = [p.name for p in op.parameters if p.name != "generator"]
    for overload in (op.function, *overloads(op.function.overloadpacket)):  # type: ignore[attr-defined]
        names = [p.name for p in operator_of(overload).parameters]
        if "generator" in names and own == [name for name in names if name != "generator"]:
            return overload
    return None


def with_own_generator(op: Operator) -> Callable[..., Any]:
    """A function of the op's arguments, and of `seed`."""
    if op.function is aten.native_dropout.default:
        return _dropout
    find = functools.cache(functools.partial(_taking_generator, op))

    def call(*args: Any, seed: int, **kwargs: Any) -> Any:
        if (function := find()) is None:
            return _redrawn(op, op.function(*args, **kwargs), seed, args, kwargs)
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        generator = torch.Generator(kwargs.get("device") or next(devices, targets.HOST))
        drawn = function(*args, **kwargs | {"generator": generator.manual_seed(seed)})
        return _redrawn(op, drawn, seed, args, kwargs)

    return call
