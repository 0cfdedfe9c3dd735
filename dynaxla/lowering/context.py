"""The settings of the lowering in progress: the only global state that a rule may read."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from dynaxla import hlo
from dynaxla.settings import Settings

_settings: ContextVar[Settings] = ContextVar("settings")
settings = _settings.get


@contextlib.contextmanager
def building(target: str, settings: Settings) -> Iterator[hlo.Builder]:
    token = _settings.set(settings)
    try:
        with hlo.Builder(target).active() as builder:
            yield builder
    finally:
        _settings.reset(token)
