"""Whether a call would fit a mesh that the user lacks, and what its devices would exchange."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dynaxla.devices.resident import OutlinedDevice
from dynaxla.diagnostics import text
from dynaxla.runtime.resident import batches

_SIZES_SHOWN = 4


class Collective(NamedTuple):
    kind: str
    bytes: int
    """Of its result, on one device."""
    times: int


def _amount(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


@dataclasses.dataclass(repr=False)
class Outline:
    """Print it, or read its attributes. All bytes are those of one device."""

    target: str
    mesh: dict[str, int]
    result: Any
    executions: int
    held_bytes: int
    """By tensors, after the call."""
    peak_bytes: int
    """With XLA's temporaries, during the execution that needs most."""
    collectives: list[Collective]
    """Those that move most come first."""

    def _lines(self) -> Iterator[str]:
        axes = " x ".join(f"{name}={size}" for name, size in self.mesh.items()) or "one device"
        yield f"preview for {self.target}, {axes}: {text.counted(self.executions, 'execution')}"
        peak, held = _amount(self.peak_bytes), _amount(self.held_bytes)
        yield f"on each device: {peak} at the peak, and {held} held afterwards"
        for kind in dict.fromkeys(each.kind for each in self.collectives):
            own = [each for each in self.collectives if each.kind == kind]
            total = _amount(sum(each.bytes * each.times for each in own))
            sizes = [f"{each.times} x {_amount(each.bytes)}" for each in own[:_SIZES_SHOWN]]
            listed = ", ".join(sizes) + ", ..." * (len(own) > _SIZES_SHOWN)
            yield f"{kind}: {sum(each.times for each in own)}, of {total} in all ({listed})"

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def observe(device: OutlinedDevice, call: Callable[[], Any]) -> Outline:
    device.runs.clear()
    result = call()
    batches.end()
    held, counts = device.held_bytes(), sum((own for _, own in device.runs), collections.Counter())
    found = [Collective(kind, size, times) for (kind, size), times in counts.items()]
    found.sort(key=lambda each: -each.bytes * each.times)
    peak = max([held, *(used for used, _ in device.runs)])
    mesh = dict(device.handle.axes)
    return Outline(device.stands_for, mesh, result, len(device.runs), held, peak, found)
