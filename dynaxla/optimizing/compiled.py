"""A compiled function whose batch and length are symbols from its first call on."""

import contextlib
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from dynaxla import backend  # noqa: F401
from dynaxla.compat import checkpointing, frame_hooks, hints
from dynaxla.options import VARYING

Axes = Iterable[tuple[torch.Tensor, Sequence[int]]]

# Beyond Dynamo's limit. Sizes of one, training and evaluation each double the graphs.
_EXTRA_GRAPHS = 24
_calling: ContextVar[tuple[Callable[[], Axes], bool] | None] = ContextVar("calling", default=None)


@contextlib.contextmanager
def _hinted() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if call := _calling.get():
            changing, is_of_transformers = call
            if is_of_transformers:
                # Its layers set a flag, and restore it before they return.
                stack.enter_context(checkpointing.without_replayed_side_effects())
            stack.enter_context(hints.dynamic_axes(changing()))
            stack.enter_context(hints.without_notices())
        yield


frame_hooks.install(_hinted)


def changing_axes(arguments: Iterable[Any]) -> Axes:
    """All axes but an image's: Dynamo fixes those again that a weight determines."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument, range(argument.ndim if argument.ndim <= 3 else 1)
        elif type(argument) is dict:
            yield from changing_axes(argument.values())
        elif type(argument) in (list, tuple):
            yield from changing_axes(argument)


class Compiled:
    is_of_transformers = False

    def __init__(self, function: Any, options: Mapping[str, Any], name: str = "") -> None:
        """Reports call it by `name`, or else by that of the method which it wraps."""
        # Dynamo keeps graphs with the code, and counts them there, so each model gets its own.
        code = function.__code__.replace(co_qualname=name or function.__qualname__)
        parts = function.__globals__, function.__name__, None, function.__closure__
        own = types.FunctionType(code, *parts)
        self._function = torch.compile(own, backend="dynaxla", options={**options, VARYING: True})
        self._extra_graphs: Counter[Any] = Counter()

    def __call__(self, changing: Callable[[], Axes], /, *args: Any, **kwargs: Any) -> Any:
        """`changing` is asked only if Dynamo has to trace."""
        token = _calling.set((changing, self.is_of_transformers))
        try:
            with frame_hooks.beyond_recompile_limits(_EXTRA_GRAPHS, self._extra_graphs):
                return self._function(*args, **kwargs)
        finally:
            _calling.reset(token)
