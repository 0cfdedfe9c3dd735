"""Give the tracers a module, whatever the user gave us."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from dynaxla.compat import exported


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        if inspect.isbuiltin(function):
            # torch.export wants a signature.
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> tuple[torch.nn.Module, str]:
    """The module, and a name for it. `model` may be a function, and may be compiled."""
    model = exported.uncompiled(model)
    named = getattr(model, "func", model)
    module = model if isinstance(model, torch.nn.Module) else _FunctionModule(model)
    return module, getattr(named, "__name__", type(named).__name__)
