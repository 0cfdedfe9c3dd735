"""A profile of one call."""

from collections.abc import Callable
from typing import Any

import torch

from dynaxla.compat import dynamo
from dynaxla.diagnostics.profiler import Profiler
from dynaxla.diagnostics.references import reaches
from dynaxla.diagnostics.timings import Profile

# Far enough for a lambda that calls a method of a trainer that holds the model.
_DEPTH = 4


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Call ``fn(*args, **kwargs)`` once, and report the time by op and by line, beside eager's.

    A result of ``torch.compile`` is called as it is, and so is a function that refers to one,
    such as a training step. Anything else is compiled with ``backend="dynaxla"`` first.
    """
    if not callable(fn):
        raise TypeError(f"profile takes a function or a module, not {type(fn).__name__}")
    if not reaches(dynamo.enters_dynamo, [fn, *args, *kwargs.values()], _DEPTH):
        fn = torch.compile(fn, backend="dynaxla")
    profiler = Profiler()
    with profiler.active(from_now=True):
        profiler.profile.result = fn(*args, **kwargs)
    return profiler.profile
