"""Run steps: each at once, or those of one optimizer step or gradient accumulation together.

A batch never outlasts that call, and anything that needs one of its values runs it first.
"""

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.compat import pjrt, xla
from dynaxla.compiler import standalone
from dynaxla.compiler.executables import Executable, Unloaded, admit
from dynaxla.compiler.records import Variant
from dynaxla.devices.hosts import Hosts
from dynaxla.devices.resident import ResidentDevice
from dynaxla.ir.plan import Sizing
from dynaxla.lowering import segment as lowering
from dynaxla.lowering import table
from dynaxla.lowering.context import building
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.runtime.resident import agreement, checks, steps
from dynaxla.runtime.resident.steps import Step
from dynaxla.runtime.resident.storage import Storage
from dynaxla.settings import Settings
from dynaxla.targets import HOST
from dynaxla.targets.pjrt.sharding import part_count

_MOST_STEPS = 20_000
_MOST_KEYS = 4096

_executables: dict[Hashable, Executable] = {}


def settings_for(device: ResidentDevice) -> Settings:
    return _settings(device, Settings.traced(), device.target.unguarded())


@functools.cache
def _settings(device: ResidentDevice, traced: Settings, unguarded: Any) -> Settings:
    return device.target.settings(traced, unguarded)


@functools.lru_cache(maxsize=1024)
def _sizes(device: ResidentDevice, ints: tuple[int, ...]) -> xla.Buffer:
    return device.put(torch.tensor(ints, dtype=torch.int64, device=HOST))


def _elements(count: int, dtype: hlo.DType) -> Iterator[hlo.Value]:
    if count:
        vector = hlo.builder().main.add_argument([count], dtype)
        return (hlo.reshape(hlo.narrow(vector, 0, at, 1), ()) for at in range(count))
    return iter(())


class Batch:
    def __init__(self, device: ResidentDevice) -> None:
        self.device = device
        self.entries: list[tuple[Step, tuple[int, ...]]] = []
        self.only_fills = True
        self.ints: list[int] = []
        self.floats: list[float] = []
        self._seeds: list[int] = []
        """Their positions in `ints`."""
        self._lineages: list[str] = []
        self._storages: list[weakref.ref[Storage]] = []
        self._arguments: dict[int, tuple[xla.Buffer, torch.dtype, pjrt.Sharding]] = {}
        self._written: dict[int, pjrt.Sharding | None] = {}
        """By slot, how the new buffer must be split."""

    def _slot(self, storage: Storage) -> int:
        if storage.slot is None:
            storage.slot = len(self._storages)
            self._storages.append(weakref.ref(storage))
            if storage.buffer is not None:
                self._arguments[storage.slot] = storage.buffer, storage.held.dtype, storage.split
                if self.device.hosts:
                    self._lineages.append(agreement.storage_text(storage))
        return storage.slot

    def add(
        self,
        step: Step,
        storages: Sequence[Storage],
        ints: Sequence[int],
        floats: Sequence[float] = (),
        is_split_stated: bool = False,
    ) -> None:
        """`storages` are those that it reads and writes: blank, pending or with a buffer."""
        slots = tuple(map(self._slot, storages))
        self.entries.append((step, slots))
        self.ints += ints
        self.floats += floats
        if step.node and step.node.seed:
            self._seeds.append(len(self.ints) - 1)
        count = len(step.reads)
        for write, storage, slot in zip(step.writes, storages[count:], slots[count:], strict=True):
            if write.window:
                is_stated = is_split_stated or storage.split or slot in self._arguments
                self._written.setdefault(slot, storage.split if is_stated else None)
                storage.is_pending, storage.on_host = True, None

    def _module(self, results: Sequence[int], settings: Settings) -> hlo.Module:
        target, mesh = self.device.target, self.device.handle.axes
        with building(target.rules, settings) as builder:
            buffers = {
                slot: builder.main.add_argument(buffer.shape, HLO_TYPES[dtype])
                for slot, (buffer, dtype, _) in self._arguments.items()
            }
            aliases = {at: results.index(s) for at, s in enumerate(buffers) if s in results}
            ints, floats = _elements(len(self.ints), hlo.i64), _elements(len(self.floats), hlo.f64)
            for step, slots in self.entries:
                steps.emit(step, slots, buffers, ints, floats)
            builder.location = ""
            name = self.entries[0][0].name + " and more" * (len(self.entries) > 1)
            module = lowering.finish(
                name, [buffers[s] for s in results], aliases, target.hlo_passes
            )
        stated = {
            position: split
            for position, slot in enumerate(results)
            if (split := self._written[slot]) is not None
            if not any(n % part_count(names, mesh) for n, names in zip(buffers[slot].extent, split))  # noqa: B905
        }
        shardings = [split for _, _, split in self._arguments.values()]
        return dataclasses.replace(module, mesh=mesh, shardings=shardings, result_shardings=stated)

    def _build(self, results: Sequence[int], settings: Settings) -> Executable:
        device, target, module = self.device, self.device.target, self._module(results, settings)
        flags = target.flags(settings) | target.flags_for_arguments(len(module.main.arguments))
        variant = Variant(Sizing(), device.threads, settings)
        parts = module.name, module, module.checks, device, variant, target.flags_for(module, flags)
        return admit(functools.partial(standalone.build, *parts))

    def _agree(self, others: Hosts) -> str:
        """Return the lineage of its results."""
        numbers = [n for at, n in enumerate(self.ints) if at not in self._seeds] + self.floats
        facts = [self.entries[0][0].name]
        facts += (fact for step, _ in self.entries for fact in step.facts)
        facts += [*map(agreement.number_text, numbers), *self._lineages]
        is_split = any(split for _, _, split in self._arguments.values())
        own = [self.ints[at] for at in self._seeds]
        lineage, seeds = agreement.before_call(others, facts, is_split, own)
        for at, seed in zip(self._seeds, seeds, strict=True):
            self.ints[at] = seed
        return lineage

    def run(self) -> None:
        alive = {
            slot: each for slot, ref in enumerate(self._storages) if (each := ref()) is not None
        }
        for storage in alive.values():
            storage.slot, storage.is_pending = None, False
        if not (results := [slot for slot in self._written if slot in alive]):
            return
        device, settings = self.device, settings_for(self.device)
        lineage = self._agree(device.hosts) if device.hosts else ""
        given = tuple((slot, x.shape, *rest) for slot, (x, *rest) in self._arguments.items())
        made = tuple((slot, self._written[slot]) for slot in results)
        key = device, settings, tuple(self.entries), given, made, *table.USER_RULES.values()
        buffers = [buffer for buffer, _, _ in self._arguments.values()]
        if self.ints:
            buffers.append(_sizes(device, tuple(self.ints)))
        if self.floats:
            buffers.append(device.put(torch.tensor(self.floats, dtype=torch.float64, device=HOST)))
        is_writing = not self._arguments.keys().isdisjoint(results)
        while True:
            if (executable := _executables.get(key)) is None:
                if len(_executables) >= _MOST_KEYS:
                    _executables.clear()
                executable = _executables[key] = self._build(results, settings)
            try:
                new = checks.launch(executable, buffers, is_writing, lambda check: check.location)
                break
            except Unloaded:
                del _executables[key]
        for slot, buffer in zip(results, new, strict=True):
            alive[slot].take(buffer)
            alive[slot].lineage = lineage


_open: Batch | None = None
optimizing_thread: int | None = None
"""The thread that is in an optimizer's step, if one is."""


def current(device: ResidentDevice) -> Batch:
    global _open
    if _open and (_open.device is not device or len(_open.entries) >= _MOST_STEPS):
        flush()
    _open = _open or Batch(device)
    return _open


def flush() -> None:
    global _open
    if batch := _open:
        _open = None
        batch.run()


def end() -> None:
    """Also for a step that has raised, or that turns out to do more than update its weights."""
    global optimizing_thread
    optimizing_thread = None
    flush()
