"""Build the executable for a segment at given sizes: from disk, or else with XLA."""

import dataclasses
import functools
import logging
import re
import time
from typing import Any

from dynaxla import devices, events, hlo, targets
from dynaxla.cache import entry, keys
from dynaxla.cache.entry import Header
from dynaxla.compat import xla
from dynaxla.compiler import disk, executables
from dynaxla.compiler.autotune import Autotuner
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.records import ExecutableRecord, Variant
from dynaxla.devices import Device
from dynaxla.errors import CompilationError, OptionError
from dynaxla.ir.plan import Segment
from dynaxla.kernels import library
from dynaxla.lowering import tuning
from dynaxla.lowering.segment import node_at
from dynaxla.options import Options

log = logging.getLogger("dynaxla")

_LOCATION = re.compile(r"[\w.]+#\d+")


class ExecutableBuilder:
    def __init__(self, segment: Segment, options: Options) -> None:
        self.segment = segment
        self.options = options
        self.target = targets.named(segment.target)

    @functools.cached_property
    def _segment_parts(self) -> dict[str, str]:
        return keys.segment_parts(self.segment)

    @property
    def _has_foreign_rules(self) -> bool:
        return bool(keys.foreign_rules(self.segment))

    def _flags(self, variant: Variant) -> dict[str, Any]:
        foreign = self.target.foreign_flags if self._has_foreign_rules else {}
        # The last argument holds the sizes.
        foreign = foreign | self.target.flags_for_arguments(len(self.segment.inputs) + 1)
        return self.target.flags(variant.settings) | foreign | dict(self.options.xla_flags)

    def build(self, variant: Variant) -> Executable:
        record, start = ExecutableRecord(variant), time.perf_counter()
        device = self._device(variant)

        def load() -> Executable:
            if disk.is_on(self.options):
                loaded, checks = self._through_disk(record, device)
            else:
                record.miss, module = "it is off", self.lower(variant)
                loaded, checks = self._compile(module, variant, device), module.checks
            return Executable(self.segment.name, device, loaded, checks, record)

        executable = executables.admit(load)
        record.seconds = time.perf_counter() - start
        return executable

    def _through_disk(
        self, record: ExecutableRecord, device: Device
    ) -> tuple[xla.LoadedExecutable, tuple[hlo.Check, ...]]:
        segment, variant, cache = self.segment, record.variant, disk.current()
        flags, machine = self._flags(variant), self._machine(variant, device)
        parts = keys.parts(
            self._segment_parts, variant.sizing, variant.settings, self.options, machine, flags
        )
        module = self.lower(variant) if self._has_foreign_rules else None
        if module:
            parts |= keys.foreign_parts(segment, module)
        record.key = entry.key_of(parts)
        loaded, checks, record.miss = cache.load_executable(record.key, device, flags)
        if loaded is not None:
            record.origin = "disk"
            return loaded, checks
        if not record.miss and (events.listeners or log.isEnabledFor(logging.DEBUG)):
            record.miss = cache.explain_miss(segment.name, parts)
        is_keyed_by_module, module = module is not None, module or self.lower(variant)
        loaded = self._compile(module, variant, device)
        if not is_keyed_by_module and keys.may_have_foreign_rules(segment):
            return loaded, module.checks
        listed = [list(dataclasses.astuple(check)) for check in module.checks]
        shapes, now = keys.shapes_text(segment, variant.sizing), time.time()
        header = Header(segment.name, shapes, parts, listed, now, now - record.started)
        problem = cache.save_executable(record.key, header, device, loaded, module)
        record.miss = problem or record.miss
        return loaded, module.checks

    def _device(self, variant: Variant) -> Device:
        flushes = variant.settings.flushes_denormals
        return devices.for_target(self.target, self.segment.device, variant.threads, flushes)

    def _machine(self, variant: Variant, device: Device) -> dict[str, str]:
        return device.key_parts() | {"threads": str(variant.threads)}

    def _tuner(self, variant: Variant) -> Autotuner | None:
        if not self.options.max_autotune:
            return None
        device = self._device(variant)
        cache = disk.current() if disk.is_on(self.options) else None
        facts = self._flags(variant), self._machine(variant, device)
        return Autotuner(self.target, device, *facts, cache)

    def lower(self, variant: Variant) -> hlo.Module:
        start = time.perf_counter()
        with tuning.tuned_by(self._tuner(variant)):
            module = self.target.lower(self.segment, variant.sizing, variant.settings)
        log.debug("lowered %s in %.3f s", self.segment.name, time.perf_counter() - start)
        return module

    def _compile(
        self, module: hlo.Module, variant: Variant, device: Device
    ) -> xla.LoadedExecutable:
        segment, flags = self.segment, self.target.flags_for(module, self._flags(variant))
        library.provide(module.kernels)
        try:
            loaded = device.compile(module, flags)
        except Exception as error:
            if refused := [name for name, _ in self.options.xla_flags if name in str(error)]:
                raise OptionError(f"XLA refuses {refused[0]} in 'xla_flags': {error}") from None
            found = _LOCATION.search(str(error))
            culprit = node_at(segment, found[0]).describe() if found else _extent(segment)
            raise CompilationError(f"XLA could not compile {culprit}\n{error}") from error
        events.count("xla_compiles")
        return loaded


def _extent(segment: Segment) -> str:
    return f"the ops from {segment.nodes[0].describe()}\nto {segment.nodes[-1].describe()}"
