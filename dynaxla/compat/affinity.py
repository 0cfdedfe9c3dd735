"""Keep XLA's threads from inheriting the one core to which OpenMP has bound the caller.

Under OMP_PROC_BIND, OMP_PLACES, GOMP_CPU_AFFINITY or KMP_AFFINITY, each of OpenMP's threads is
bound to a "place", the main thread included. A new thread starts with its creator's affinity.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

# It loads its OpenMP runtime globally, if it has one.
import torch  # noqa: F401

_BIND_PRIMARY = 2

process = ctypes.CDLL(None) if hasattr(os, "sched_getaffinity") else None


def _places() -> tuple[set[int], set[int]]:
    """The CPUs of this thread's place and of all places, which lie within any `taskset`."""
    if process is None or not hasattr(process, "omp_get_num_places"):
        return set(), set()
    places = []
    for number in range(process.omp_get_num_places()):
        cpus = (ctypes.c_int * process.omp_get_place_num_procs(number))()
        process.omp_get_place_proc_ids(number, cpus)
        places.append(set(cpus))
    if not places or process.omp_get_proc_bind() == _BIND_PRIMARY:
        return set(), set()
    # GNU's runtime gives the first place to every thread that it did not start, and binds any
    # that asks. Intel's and LLVM's deal the places out.
    own = process.omp_get_place_num() if hasattr(process, "kmp_get_affinity") else 0
    return places[max(own, 0)], set().union(*places)


@contextlib.contextmanager
def on_all_places() -> Iterator[None]:
    """Threads that start within this may run wherever ATen's do. The user's own binding stands."""
    own, everywhere = _places()
    if own == everywhere or os.sched_getaffinity(0) != own:
        yield
        return
    os.sched_setaffinity(0, everywhere)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
