"""Where executables run: clients, transfer, streams, the pool and forks."""

import functools

import torch

from dynaxla import locks, targets
from dynaxla.devices import forks, resident
from dynaxla.devices.base import Device
from dynaxla.devices.cpu import CPUDevice
from dynaxla.devices.cuda import CUDADevice
from dynaxla.devices.remote import RemoteDevice, local_mesh
from dynaxla.targets.pjrt.target import Remote

__all__ = ["Device", "empty_cache", "for_target", "native", "rng_state", "visible"]

# A buffer of one client cannot be given to another's executable, so each is made only once.
_lock = locks.new()
_cpu, _cuda = map(functools.cache, (CPUDevice, CUDADevice))


@functools.cache
def _remote(target: Remote) -> Device:
    return RemoteDevice(target.platform, local_mesh(target.platform, target.first, target.mesh))


def native(home: str, threads: int, flushes_denormals: bool = False) -> Device:
    """The device that executes where the tensors live. `home` is torch's name for that."""
    forks.note_xla_started()
    with _lock:
        return _cpu(threads, flushes_denormals) if home == targets.HOST else _cuda(home)


def for_target(
    target: targets.Target, home: str, threads: int, flushes_denormals: bool = False
) -> Device:
    """The device that runs this target's code, for tensors that live on `home`."""
    if target.is_resident:
        return resident.by_name[home]
    if not isinstance(target, Remote):
        return native(home, threads, flushes_denormals)
    forks.note_xla_started()
    with _lock:
        return _remote(target)


def visible() -> list[str]:
    """The devices that torch sees, of the kinds on which XLA can execute."""
    return [targets.HOST, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def generator_for(home: str, state: torch.Tensor | None = None) -> torch.Generator | None:
    """The one that seeds random ops there, or a new one in that `state`. None is torch's own."""
    is_resident = home in resident.by_name
    if state is None:
        return resident.generator if is_resident else None
    return torch.Generator(targets.HOST if is_resident else home).set_state(state)


def rng_state(home: str) -> torch.Tensor:
    if home in resident.by_name:
        return resident.generator.get_state()
    return torch.get_rng_state() if home == targets.HOST else torch.cuda.get_rng_state(home)


def empty_cache() -> None:
    """Return to the system the memory that dynaxla keeps for the buffers of later calls.

    Results and compiled code are untouched. The next large call fills the pool again.
    """
    CPUDevice.make_room()
    CUDADevice.make_room()
