"""Run a random op in ATen from its seed, and leave the generators that threads share alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import targets
from dynaxla.compat.operators import Operator, operator_of, overloads


def _dropout(
    x: torch.Tensor, p: float, train: bool | None, *, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """ATen's takes no generator."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _taking_generator(op: Operator) -> Callable[..., Any] | None:
    """The overload that has the same parameters, and a generator."""
    if op.function is torch.ops.aten.native_dropout.default:
        return _dropout
    own = [p.name for p in op.parameters if p.name != "generator"]
    for overload in (op.function, *overloads(op.function.overloadpacket)):  # type: ignore[attr-defined]
        names = [p.name for p in operator_of(overload).parameters]
        if "generator" in names and own == [name for name in names if name != "generator"]:
            return overload
    return None


def with_own_generator(op: Operator) -> Callable[..., Any]:
    """A function of the op's arguments, and of `seed`."""
    find = functools.cache(functools.partial(_taking_generator, op))

    def call(*args: Any, seed: int, **kwargs: Any) -> Any:
        if (function := find()) is None:
            return op.function(*args, **kwargs)
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        generator = torch.Generator(kwargs.get("device") or next(devices, targets.HOST))
        return function(*args, **kwargs | {"generator": generator.manual_seed(seed)})

    return call
