"""Have the compiled functions that a call enters use other options, for that call alone."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from torch._dynamo import eval_frame

from dynaxla import locks
from dynaxla.compat import dynamo

Recompile = Callable[[Callable[..., Any], dict[str, Any]], Callable[..., Any]]

_replace: ContextVar[Callable[[Any], Any] | None] = ContextVar("replace", default=None)
_lock = locks.new()


@contextlib.contextmanager
def retargeted(recompile: Recompile) -> Iterator[None]:
    """`recompile` is given a function, and the `dynamic` and `options` that were stated."""
    from_stance, made = eval_frame._callback_from_stance, set()

    @functools.cache
    def replace(callback: Any) -> Any:
        if not callable(callback) or callback in made or not dynamo.stated_for(callback):
            return callback
        wrapper = recompile(lambda: None, dynamo.stated_for(callback))
        made.add(new := inspect.getclosurevars(wrapper).nonlocals["self"].callback)
        return new

    def choose(callback: Any) -> Any:
        own = _replace.get()
        return from_stance(own(callback) if own else callback)

    token = _replace.set(replace)
    try:
        with _lock, patch.object(eval_frame, "_callback_from_stance", choose):
            yield
    finally:
        _replace.reset(token)
