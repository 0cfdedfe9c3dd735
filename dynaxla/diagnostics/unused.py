"""Warn of code that was meant for dynaxla, and never reached it.

A backend hears nothing of a call that bypasses the compiled function. That a program handed over no
graph at all is so known only at exit, and not for one function among several.
"""

import atexit
import contextlib
import os
import sys
import warnings

from dynaxla import events
from dynaxla.compat import checkpointing, dynamo
from dynaxla.diagnostics import text
from dynaxla.errors import DynaxlaWarning
from dynaxla.options import warn_once


def watch() -> None:
    """Called when the backend is first imported."""
    atexit.register(_warn, os.getpid())


def note_graph() -> None:
    atexit.unregister(_warn)


def watch_checkpoints() -> contextlib.AbstractContextManager[None]:
    def tell(reason: str, place: str) -> None:
        warn_once(
            f"a checkpointed function runs wholly in eager, for Dynamo cannot trace it: {reason}, "
            f"at {place}. For a model of transformers', use dynaxla.optimize(model). Otherwise "
            "compile the function inside the checkpoint, or do without the checkpoint"
        )

    return checkpointing.noting_breaks(tell)


def _warn(pid: int) -> None:
    has_failed = hasattr(sys, "last_value")
    # `dynaxla run` listens, and says so itself.
    is_explained = has_failed or events.listeners or dynamo.is_switched_off()
    if pid == os.getpid() and dynamo.was_asked_for_dynaxla() and not is_explained:
        warnings.warn_explicit(text.NEVER_COMPILED, DynaxlaWarning, "dynaxla", 0)
