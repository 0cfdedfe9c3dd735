"""Locks that a forked child finds open, although a thread that it does not have held them."""

import os
import threading
import weakref
from typing import Any

_all: weakref.WeakSet[Any] = weakref.WeakSet()


def new() -> threading.Lock:
    _all.add(lock := threading.Lock())
    return lock


def reentrant() -> threading.RLock:
    _all.add(lock := threading.RLock())
    return lock


def _open_abandoned() -> None:
    for lock in _all:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            # As the standard library does for its own.
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_abandoned)
