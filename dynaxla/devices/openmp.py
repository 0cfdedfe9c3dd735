"""Keep ATen's idle threads off the cores while XLA runs.

After each parallel op, OpenMP's threads spin in the hope of another, and XLA's get half the
processor. Pausing them changes none of OpenMP's settings: the next parallel op starts them again.
"""

import ctypes
import sys

import torch

# How long GNU's runtime spins by default.
_SPIN_SECONDS = 8e-3
# It ends paused threads. Ending one and starting another takes about this long.
_RESTART_SECONDS = 2e-4
_SOFT_PAUSE = 1

# torch loads its OpenMP runtime globally, if it has one.
_pause = (
    getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if sys.platform == "linux" else None
)


def pause_for(seconds: float) -> None:
    """If that pays for work of this length. It costs nothing while they are paused."""
    if seconds > _RESTART_SECONDS and _pause:
        lost = min(seconds, _SPIN_SECONDS) / 2
        if lost > _RESTART_SECONDS * torch.get_num_threads():
            _pause(_SOFT_PAUSE)
