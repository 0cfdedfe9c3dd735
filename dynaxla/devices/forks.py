"""XLA's threads do not survive a fork, and whatever waits for them in the child hangs."""

import contextlib
import ctypes
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch

from dynaxla.compat.forks import jax_backend_started
from dynaxla.errors import DynaxlaWarning

_started = False
_has_warned = False
keep_alive: list[Callable[[], Iterable[object]]] = []
"""Each gives objects whose destructors would wait for XLA's threads."""


def _forked_before_import() -> bool:
    """JAX has started XLA, yet none of its threads are here."""
    try:
        alone = len(os.listdir("/proc/self/task")) <= threading.active_count()
    except OSError:
        return False
    return alone and jax_backend_started()


xla_is_lost = _forked_before_import()


def note_xla_started() -> None:
    global _started
    _started = True


def _after_fork() -> None:
    global xla_is_lost, _has_warned
    xla_is_lost, _has_warned = xla_is_lost or _started or jax_backend_started(), False
    for source in keep_alive:
        for inherited in source():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Run ATen in XLA's place. OpenMP's threads are gone too, so it gets just this one."""
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            "This process was forked after XLA had started, so dynaxla runs its graphs in ATen "
            "here. Start processes with the 'spawn' method to use XLA in them.",
            DynaxlaWarning,
            stacklevel=3,
        )
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
