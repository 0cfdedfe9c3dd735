"""``torch.pjrt``: what torch and its libraries ask of a device's module, as of ``torch.cuda``."""

import contextlib
import sys
from typing import Any

import torch

from dynaxla.devices import forks, resident
from dynaxla.runtime.resident import batches, checks
from dynaxla.runtime.resident import storage as storages

# Without this, a checkpoint would not restore the generator, and draw other numbers in backward.
_initialized = True


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available


def device_count() -> int:
    return max(len(resident.by_name), 1)


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    """A tensor's own device decides where an op runs."""


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


stream = device


def synchronize(device: Any = None) -> None:
    """Wait for all that has been launched, and raise if a check has failed."""
    with storages.lock:
        batches.end()
        checks.settle()
        with checks.as_on_cuda():
            storages.wait_for_all()


class Stream:
    """There is only one, and a copy to the host has ended when it returns."""

    def synchronize(self) -> None:
        synchronize()


_stream = Stream()


def current_stream(device: Any = None) -> Stream:
    return _stream


def memory_allocated(device: Any = None) -> int:
    return storages.held_bytes()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The bytes that no tensor holds, and all that the first device has."""
    total = int(min(next(iter(resident.by_name.values())).capacity, sys.maxsize))
    return total - memory_allocated(), total


def empty_cache() -> None:
    """A buffer is freed with its last tensor."""


def manual_seed_all(seed: int) -> None:
    resident.generator.manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(device: Any = None) -> torch.Tensor:
    return resident.generator.get_state()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    resident.generator.set_state(state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return forks.xla_is_lost
