"""A forked child has none of its parent's threads, and whatever waits for them there hangs."""

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from dynaxla.compat.forks import is_xla_thread, jax_backend_started
from dynaxla.errors import DynaxlaWarning
from dynaxla.files import system_text

_PF_FORKNOEXEC = 0x40
_IMPORTED_IN = os.getpid()

_started = False
_has_warned = False
keep_alive: list[Callable[[], Iterable[object]]] = []
"""Each gives objects whose destructors would wait for XLA's threads."""


class _Status(NamedTuple):
    """What Linux says of a process in /proc/PID/stat."""

    parent: int
    is_forked: bool
    """It has executed no new program since."""
    threads: int
    stack_start: int
    """Chosen at random for a new program, and inherited by a fork."""


def _status_of(process: int | str) -> _Status | None:
    # Numbered as in proc(5). The second field, the name, may hold anything.
    after_name = system_text(f"/proc/{process}/stat").rpartition(")")[2]
    field = dict(enumerate(map(int, after_name.split()[1:]), 4))
    if 28 not in field:
        return None
    return _Status(field[4], bool(field[9] & _PF_FORKNOEXEC), field[20], field[28])


@functools.cache
def _forked_from_threads(pid: int) -> bool:
    """A parent with a single thread, such as a fork server, can have left none behind."""
    own = _status_of("self")
    if own is None or not own.is_forked:
        # A sandbox may hide the flag in /proc, so compare process ids instead.
        return pid != _IMPORTED_IN
    while own.is_forked:
        parent = _status_of(own.parent)
        if parent is None or parent.threads > 1 or parent.stack_start != own.stack_start:
            return True
        own = parent
    return False


def may_have_lost_threads() -> bool:
    """Whether this thread was forked away from other threads, even before dynaxla's import."""
    pid = os.getpid()
    return _forked_from_threads(pid) and threading.get_native_id() == pid


def _lost_before_import() -> bool:
    """JAX has started XLA, yet none of its threads are here."""
    if not jax_backend_started() or not (own := _status_of("self")):
        return False
    if own.threads <= threading.active_count():
        return True
    return own.is_forked and not any(map(is_xla_thread, Path("/proc/self/task").iterdir()))


xla_is_lost = _lost_before_import()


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
