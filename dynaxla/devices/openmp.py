"""Keep ATen's idle threads off the cores while XLA runs.

After each parallel op, OpenMP's threads spin in the hope of another, and XLA's get half the
processor. Pausing them changes none of OpenMP's settings: the next parallel op starts them again.
"""

import os

import torch

from dynaxla.compat.affinity import process
from dynaxla.devices import forks

# How long GNU's runtime spins by default.
_SPIN_SECONDS = 8e-3
# A pause ends the threads. Ending one and starting it again takes about this long.
RESTART_SECONDS = 2e-4
_SOFT_PAUSE = 1

_pause = getattr(process, "omp_pause_resource_all", None)


def pause_for(seconds: float) -> None:
    """Pause OpenMP's threads, if that pays for a run this long. Pausing them again is free."""
    if _pause:
        lost, threads = min(seconds, _SPIN_SECONDS) / 2, torch.get_num_threads()
        pays = threads > 1 and lost > RESTART_SECONDS * threads
        # GNU's runtime waits for each thread to end, and does not know that a fork has lost them.
        if pays and not forks.may_have_lost_threads() and _would_restart_apart(threads):
            _pause(_SOFT_PAUSE)


def _would_restart_apart(threads: int) -> bool:
    """Whether restarted threads get a CPU each: unbound, they inherit the caller's affinity."""
    return len(os.sched_getaffinity(0)) >= threads or bool(process and process.omp_get_proc_bind())
