"""Search what a function refers to, for the compiled code that it may call."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.nn.Module):
        return [*value.modules(), *(part.forward for part in value.modules())]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        try:
            names = inspect.getclosurevars(value)
        except ValueError:
            return []
        return [*names.nonlocals.values(), *names.globals.values(), *(value.__defaults__ or ())]
    if isinstance(value, list | tuple | dict):
        return value.values() if isinstance(value, dict) else value
    return (
        ()
        if isinstance(value, types.ModuleType | type)
        else getattr(value, "__dict__", {}).values()
    )


def reaches(is_wanted: Callable[[Any], bool], roots: Iterable[Any], depth: int) -> bool:
    """Whether a callable `is_wanted` within `depth` levels, of which the `roots` are the first."""
    level, seen = list(roots), dict[int, Any]()
    for _ in range(depth):
        level = [seen.setdefault(id(value), value) for value in level if id(value) not in seen]
        if any(callable(value) and is_wanted(value) for value in level):
            return True
        level = [each for value in level for each in _references(value)]
    return False
