"""``mode="max-autotune"``: time each form of an op on its own, and remember the fastest."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.cache import entry, keys
from dynaxla.cache.entry import Entry, Header
from dynaxla.compiler.disk import Disk
from dynaxla.compiler.executables import Executable
from dynaxla.devices import Device
from dynaxla.hlo import Value
from dynaxla.kernels import library
from dynaxla.lowering.context import building, settings
from dynaxla.lowering.promotion import TORCH_TYPES
from dynaxla.lowering.tuning import Form
from dynaxla.targets import Target

log = logging.getLogger("dynaxla")

# With fewer elements in all operands, no form takes long enough to matter.
_SMALLEST = 2**15
_ROUNDS = 5
# Timing is noisy, and a lone op finds its operands in the cache: the cost model's choice stands
# unless another is clearly faster.
_MARGIN = 0.93

_choices: dict[str, str] = {}


def _order(x: Value) -> list[int]:
    return hlo.physical_order([x]) or list(range(x.ndim))


class Autotuner:
    """A choice is kept as a cache entry without code, whose text names the form."""

    def __init__(
        self,
        target: Target,
        device: Device,
        flags: Mapping[str, Any],
        machine: Mapping[str, str],
        cache: Disk | None,
    ) -> None:
        self.target, self.device = target, device
        self.flags, self.machine, self.cache = flags, machine, cache

    def __call__(self, problem: str, forms: Mapping[str, Form], operands: Sequence[Value]) -> str:
        if sum(math.prod(x.extent) for x in operands) < _SMALLEST:
            return next(iter(forms))
        shapes = ", ".join(f"{x.dtype}{list(x.extent)} in order {_order(x)}" for x in operands)
        parts = {"problem": f"{problem}: {', '.join(forms)}", "signature": shapes}
        parts |= keys.environment(settings(), self.machine, self.flags)
        key = entry.key_of(parts)
        if key not in _choices:
            if stored := self.cache and self.cache.load(key)[0]:
                _choices[key] = stored.stablehlo
            else:
                _choices[key] = self._measure(problem, forms, operands)
                if self.cache:
                    header = Header("(autotuned form)", shapes, parts, [], time.time(), 0.0)
                    self.cache.save(key, Entry.of(header, _choices[key], b""))
        return _choices[key]

    def _measure(self, problem: str, forms: Mapping[str, Form], operands: Sequence[Value]) -> str:
        buffers = []
        for x in operands:
            shape, dtype = [x.extent[axis] for axis in _order(x)], TORCH_TYPES[x.dtype]
            buffers.append(self.device.put(torch.ones(shape, dtype=dtype, device=self.device.home)))
        candidates = {name: self._compiled(form, operands) for name, form in forms.items()}
        best = dict.fromkeys(forms, math.inf)
        for _ in range(_ROUNDS):
            for name, candidate in candidates.items():
                start = time.perf_counter()
                candidate.run(buffers, [lambda result: result.block_until_ready()])
                best[name] = min(best[name], time.perf_counter() - start)
        log.debug("autotuned %s on %s: %s", problem, list(operands), best)
        best[next(iter(forms))] *= _MARGIN
        return min(best, key=best.__getitem__)

    def _compiled(self, form: Form, operands: Sequence[Value]) -> Executable:
        with building(self.target.name, settings()) as builder:
            arguments = []
            for x in operands:
                stored = builder.main.add_argument([x.extent[axis] for axis in _order(x)], x.dtype)
                arguments.append(hlo.untranspose(stored, _order(x)))
            result = form(*arguments)
            # Leave out the last transpose: in a graph, the next op could read any layout.
            builder.main.results = [hlo.transpose(result, _order(result))]
            for hlo_pass in self.target.hlo_passes:
                hlo_pass(builder.main)
            module = hlo.Module("candidate", builder.main)
        flags = self.target.flags_for(module, dict(self.flags))
        library.provide(module.kernels)
        loaded = self.device.compile(module, flags)
        return Executable(module.name, self.device, loaded)
