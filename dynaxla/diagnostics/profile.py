"""A profile of one call."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dynaxla.compat import dynamo
from dynaxla.diagnostics.profiler import Profiler
from dynaxla.diagnostics.timings import Profile

# Far enough for a lambda that calls a method of a trainer that holds the model.
_DEPTH = 4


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


def _reaches_compiled_code(*roots: Any) -> bool:
    level, seen = list(roots), dict[int, Any]()
    for _ in range(_DEPTH):
        level = [seen.setdefault(id(value), value) for value in level if id(value) not in seen]
        if any(callable(value) and dynamo.enters_dynamo(value) for value in level):
            return True
        level = [each for value in level for each in _references(value)]
    return False


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Call ``fn(*args, **kwargs)`` once, and report the time by op and by line, beside eager's.

    A result of ``torch.compile`` is called as it is, and so is a function that refers to one,
    such as a training step. Anything else is compiled with ``backend="dynaxla"`` first.
    """
    if not callable(fn):
        raise TypeError(f"profile takes a function or a module, not {type(fn).__name__}")
    if not _reaches_compiled_code(fn, *args, *kwargs.values()):
        fn = torch.compile(fn, backend="dynaxla")
    profiler = Profiler()
    with profiler.active(from_now=True):
        profiler.profile.result = fn(*args, **kwargs)
    return profiler.profile
