"""In place of the user's own objects: a module for any callable, a record for any result."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from dynaxla.compat import exported


class Record(dict[str, Any]):
    """Fields that can be read by name, as attributes, or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        if inspect.isbuiltin(function):
            # torch.export wants a signature.
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)


def label_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def as_module(model: Callable[..., Any]) -> tuple[torch.nn.Module, str]:
    """The module, and a name for it. `model` may be a function, and may be compiled."""
    model = exported.uncompiled(model)
    module = model if isinstance(model, torch.nn.Module) else _FunctionModule(model)
    return module, label_of(model)
