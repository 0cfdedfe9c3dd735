"""The devices that `dynaxla.device` makes, whose tensors are XLA's own buffers."""

import collections
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dynaxla import hlo, targets
from dynaxla.compat import pjrt, xla, xla_profiler
from dynaxla.devices import forks, hosts, remote
from dynaxla.devices.base import History
from dynaxla.devices.remote import RemoteDevice
from dynaxla.errors import DynaxlaError
from dynaxla.targets import HOST

generator = torch.Generator(HOST)
"""Gives the random ops on all of them their seeds."""
by_name: dict[str, "ResidentDevice"] = {}
"""By torch's name, such as ``pjrt:0``."""

_DISABLED = "xla_disable_hlo_passes"
_FOR_AN_OUTLINE = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("
)
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")


class ResidentDevice(RemoteDevice):
    has_values = True

    def __init__(
        self, place: torch.device, platform: str, mesh: pjrt.Mesh, others: hosts.Hosts | None
    ) -> None:
        super().__init__(platform.partition(":")[0], mesh)
        self.place, self.hosts = place, others
        self.target = targets.named(targets.remote_name(platform, mesh.axes, is_resident=True))
        self.capacity = self._capacity()
        """In bytes, for this process's devices together."""
        self.threads = torch.get_num_threads()

    def _capacity(self) -> float:
        if self.handle.client.platform == HOST:
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits = ((d.memory_stats() or {}).get("bytes_limit") for d in self.handle.local)
        return sum(limit or float("inf") for limit in limits)

    def require_usable(self) -> None:
        if forks.xla_is_lost:
            raise RuntimeError(
                f"{self.place} cannot be used in a process that was forked after XLA had started. "
                "Keep a DataLoader's tensors on the CPU, or use the 'spawn' start method"
            )


class OutlinedDevice(ResidentDevice):
    """Stands for a mesh that the user lacks. It compiles, and adds up what running would take."""

    has_values = False

    def __init__(self, place: torch.device, platform: str, axes: pjrt.Axes) -> None:
        super().__init__(place, HOST, remote.local_mesh(HOST, 0, axes), None)
        self.stands_for, self.capacity = platform, float("inf")
        self.runs: list[tuple[int, collections.Counter[tuple[str, int]]]] = []
        """For each execution: the bytes in use on one device, and its collectives by size."""
        self.held_bytes: Callable[[], int] = int
        """On one device, between executions."""

    def compile(self, module: hlo.Module | bytes, flags: Mapping[str, Any]) -> xla.LoadedExecutable:
        # The CPU's compiler would hold all gradients whole, to reduce them at once.
        passes = f"{flags.get(_DISABLED, '')},cpu-all-reduce-combiner"
        return super().compile(module, {**flags, **_FOR_AN_OUTLINE, _DISABLED: passes})

    def put(self, tensor: torch.Tensor, sharding: pjrt.Sharding = ()) -> xla.Buffer:
        return pjrt.outline(self.handle, tensor.shape, remote.numpy_dtype(tensor.dtype), sharding)

    def get(self, buffer: xla.Buffer) -> torch.Tensor:
        return torch.zeros(buffer.shape, dtype=getattr(torch, buffer.dtype.name), device=HOST)

    def key_parts(self) -> dict[str, str]:
        return super().key_parts() | {"devices": f"{len(self.handle.devices)} for a preview"}

    def execute(
        self, loaded: xla.LoadedExecutable, buffers: list[xla.Buffer], history: History
    ) -> list[xla.Buffer]:
        needs = loaded.get_compiled_memory_stats()
        added = needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
        found = _COLLECTIVE.findall(xla_profiler.optimized_text(loaded))
        collectives = collections.Counter((kind, _bytes_in(types)) for types, kind in found)
        self.runs.append((self.held_bytes() + added, collectives))
        return loaded.outline()


def _bytes_in(types: str) -> int:
    def size(bits: str, dims: str) -> int:
        return torch.Size(map(int, filter(None, dims.split(",")))).numel() * int(bits or 8) // 8

    return sum(size(*array) for array in _ARRAY.findall(types))


def find(device: str, axes: pjrt.Axes) -> tuple[pjrt.Mesh, hosts.Hosts | None]:
    forks.note_xla_started()
    platform, _, first = device.partition(":")
    if not axes or not (others := hosts.joined(platform)):
        return remote.local_mesh(platform, int(first or 0), axes), None
    total = pjrt.device_count(axes)
    client = hosts.cpu_client(others, total) if platform == HOST else remote.client(platform, 0)
    found: Sequence[Any] = sorted(client.devices(), key=lambda d: (d.process_index, d.id))
    if len(found) != total or first:
        raise DynaxlaError(
            f"a mesh over {others.count} processes must have all their {len(found)} {platform} "
            f"devices, but {dict(axes)} has {total}"
        )
    return pjrt.Mesh(tuple(found), axes), others


def add(
    device: str, axes: pjrt.Axes, found: tuple[pjrt.Mesh, hosts.Hosts | None] | None
) -> ResidentDevice:
    """Without what `find` has `found`, it is an `OutlinedDevice`."""
    forks.note_xla_started()
    place = torch.device(targets.RESIDENT_TYPE, len(by_name))
    made = ResidentDevice(place, device, *found) if found else OutlinedDevice(place, device, axes)
    by_name[str(place)], targets.RESIDENT[str(place)] = made, made.target
    return made
