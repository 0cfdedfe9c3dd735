"""Warn at exit if the program asked for dynaxla, and never handed it a graph.

A backend hears nothing of a call that bypasses the compiled function, so this cannot be known
earlier, nor for one function among several.
"""

import atexit
import os
import sys
import warnings

from dynaxla import events
from dynaxla.compat import dynamo
from dynaxla.diagnostics import text
from dynaxla.errors import DynaxlaWarning


def watch() -> None:
    """Called when the backend is first imported."""
    atexit.register(_warn, os.getpid())


def note_graph() -> None:
    atexit.unregister(_warn)


def _warn(pid: int) -> None:
    has_failed = hasattr(sys, "last_value")
    # `dynaxla run` listens, and says so itself.
    is_explained = has_failed or events.listeners or dynamo.is_switched_off()
    if pid == os.getpid() and dynamo.was_asked_for_dynaxla() and not is_explained:
        warnings.warn_explicit(text.NEVER_COMPILED, DynaxlaWarning, "dynaxla", 0)
