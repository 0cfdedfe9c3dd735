"""The queue of compilations that no caller waits for, and the one thread that works through it."""

import atexit
import contextlib
import contextvars
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from dynaxla import pacing
from dynaxla.compat.affinity import on_all_places
from dynaxla.devices import forks
from dynaxla.errors import DynaxlaWarning
from dynaxla.kernels.float_mode import is_flushing


class _Job(NamedTuple):
    work: Callable[[], object]
    context: contextvars.Context
    """torch keeps its settings there."""
    flushes_denormals: bool
    """Constants are computed as in the thread that asked."""
    ended: Callable[[], object]


class Failure:
    """The error of a job. Whoever asked for the job keeps it, and raises it at the next chance."""

    def __init__(self, error: BaseException) -> None:
        error.add_note("This compilation ran in the background, for an earlier call.")
        self._error, self._key = error, object()
        _unraised[self._key] = str(error)

    def take(self) -> BaseException:
        _unraised.pop(self._key, None)
        return self._error


_unraised: dict[object, str] = {}
"""For the warning at exit."""
_changed = threading.Condition()
_jobs: deque[_Job] = deque()
_worker: threading.Thread | None = None
_is_busy = False
_is_closed = False
_forking: set[int] = set()


def submit(work: Callable[[], object], ended: Callable[[], object] = lambda: None) -> None:
    """Have `work` done, which keeps its own errors. `ended` follows, also if the job is dropped."""
    global _worker
    # A child forked from now on would wait for jobs that it does not have.
    forks.note_xla_started()
    with _changed:
        if _is_closed:
            return
        _jobs.append(_Job(work, contextvars.copy_context(), is_flushing(), ended))
        if _worker is None or not _worker.is_alive():
            # A daemon, or Python would work off the whole queue before it runs `_close`.
            _worker = threading.Thread(target=_work, name="dynaxla compiler", daemon=True)
            with on_all_places():
                _worker.start()


def _next_job() -> _Job | None:
    global _worker, _is_busy
    with _changed:
        _is_busy = False
        _changed.notify_all()
        _changed.wait_for(lambda: not _forking)
        if _jobs:
            _is_busy = True
            return _jobs.popleft()
        _worker = None
        _changed.notify_all()
        return None


def _work() -> None:
    pacing.take_turns()
    while job := _next_job():
        torch.set_flush_denormal(job.flushes_denormals)
        job.context.run(job.work)
        job.ended()


def wait(timeout: float | None = None) -> bool:
    """Wait until nothing is compiling in the background, or for at most `timeout` seconds.

    Returns whether the queue is empty. A compilation that failed is raised by the next call of its
    graph that finds no executable, not here.
    """
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
    limit = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
    with _changed:
        return _changed.wait_for(lambda: _worker is None, limit)


def _drop_jobs() -> None:
    with _changed:
        dropped = list(_jobs)
        _jobs.clear()
    for job in dropped:
        job.ended()


def forget() -> None:
    """For when Dynamo is reset: none of the graphs will be called again."""
    _drop_jobs()
    wait()
    _unraised.clear()


@atexit.register
def _close() -> None:
    """XLA cannot be interrupted, and crashes if the process is torn down while it compiles."""
    global _is_closed
    _is_closed = True
    _drop_jobs()
    try:
        wait()
    except KeyboardInterrupt:
        _die_of_interrupt()
    for error in _unraised.values():
        message = f"a compilation failed in the background, and no later call raised it: {error}"
        warnings.warn(message, DynaxlaWarning, stacklevel=1)


def _die_of_interrupt() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _before_fork() -> None:
    """A child would inherit the locks that a compilation holds, in Python, XLA and LLVM."""
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: not _is_busy or threading.current_thread() is _worker)


def _after_fork_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_fork_in_child() -> None:
    """The worker stayed behind. The child runs its graphs in ATen, and needs none of the jobs."""
    global _changed, _worker, _is_busy
    _changed, _worker, _is_busy = threading.Condition(), None, False
    _forking.clear()
    _jobs.clear()
    _unraised.clear()


forks.keep_alive.append(lambda: list(_jobs))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
