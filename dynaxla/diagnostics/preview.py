"""What another device would be given, worked out from CPU tensors."""

import collections
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynaxla.compat import dynamo, frame_hooks, retargeting
from dynaxla.compiler.build import ExecutableBuilder
from dynaxla.compiler.records import ExecutableRecord, GraphRecord, Variant
from dynaxla.devices import resident
from dynaxla.diagnostics import explain, outline
from dynaxla.diagnostics.references import reaches
from dynaxla.errors import CompilationError, OptionError, Unsupported
from dynaxla.options import PREVIEW, resolve
from dynaxla.runtime import hooks
from dynaxla.runtime.aten import Slots
from dynaxla.runtime.hooks import Stage, Subject
from dynaxla.runtime.segment import SegmentRunner
from dynaxla.targets.base import Memory

_TARGETS = ("cpu", "cuda", "tpu")
_OF_A_REAL_RUN = ("    executable", "XLA never ran: no segment", "  recompiled")
_PARTS = ("arguments", "results", "temporaries")
_MIB = 1 << 20
_SEARCH_DEPTH = 5
_EXTRA_GRAPHS = 64


def previewing(_: Subject, stages: list[Stage]) -> list[Stage]:
    """Each segment notes what would be compiled for it, and computes in ATen."""
    return hooks.for_segments(stages, lambda runner, _: functools.partial(_preview, runner))


def _preview(runner: SegmentRunner, slots: Slots) -> None:
    if runner.shardings:
        runner.settings = runner.shardings.follow(runner.settings, slots)
    variant = runner.compiler.variant_for(runner.request(runner.values(slots)))
    executables = runner.compiler.record.executables
    if all(variant != earlier.variant for earlier in executables):
        executables.append(ExecutableRecord(variant))
    runner.replay(slots)


class Preview(explain.Explanation):
    """An `Explanation` for another device. `memory` has XLA's figures, by segment."""

    def __init__(
        self, target: str, result: Any, ran: list[GraphRecord], breaks: list[tuple[str, str]]
    ) -> None:
        super().__init__(result, ran, breaks)
        self.target = target
        self.memory: dict[str, Memory] = {}
        self._why_no_memory = ""
        for builder, variant in self._modules:
            try:
                name, found = builder.segment.name, _memory(builder, variant)
            except Unsupported as reason:
                self._why_no_memory = str(reason)
                break
            while name in self.memory:
                name += "'"
            self.memory[name] = found

    def _lines(self) -> Iterator[str]:
        yield f"preview for {self.target}"
        lines = super()._lines()
        yield from (line for line in lines if not line.startswith(_OF_A_REAL_RUN))
        yield ""
        if self._why_no_memory:
            yield f"no memory figures: {self._why_no_memory}"
        for name, memory in self.memory.items():
            listed = (f"{getattr(memory, part) / _MIB:,.1f} of {part}" for part in _PARTS)
            verdict = "fits" if memory.total <= memory.capacity else "does not fit"
            yield (
                f"memory of {name}: {memory.total / _MIB:,.1f} MiB ({', '.join(listed)}); "
                f"{verdict} in the {memory.capacity / _MIB:,.0f} MiB of an {memory.device}"
            )


def _memory(builder: ExecutableBuilder, variant: Variant) -> Memory:
    text = builder.lower(variant).text
    try:
        return builder.target.memory_without_hardware(text, variant.settings)
    except RuntimeError as error:
        raise CompilationError(f"XLA could not compile {builder.segment.name}\n{error}") from error


@functools.cache
def _isolation() -> dict[str, Any]:
    """Keeps previews from using up the function's recompilations, where torch can."""
    can = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if can else {}


def _has_options(value: Any) -> bool:
    """Dynamo would trace into such a function, and so drop them."""
    is_code = isinstance(value, types.FunctionType | torch.nn.Module)
    return is_code and bool(dynamo.is_optimized(value) or dynamo.uncompiled(value)[1])


def _compiled_for(device: str, fn: Callable[..., Any], stated: dict[str, Any]) -> Any:
    # A preview lists each fallback, where the option would stop at the first.
    ours: dict[str, Any] = {"device": device, "fallback": "allow", "freeze": False, PREVIEW: True}
    options, dynamic = dict(stated.get("options", {})), stated.get("dynamic")
    if not dynamic and "buckets" not in options:
        # Dynamo remembers the sizes of earlier previews, which must not get this one padded.
        options.setdefault("shapes", "exact")
    return torch.compile(
        fn, backend="dynaxla", dynamic=dynamic, options=options | ours, **_isolation()
    )


def preview(
    target: str | torch.device, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Preview | outline.Outline:
    """Report what ``fn(*args, **kwargs)`` would give to "cpu", "cuda" or "tpu", as `explain` does.

    The tensors are CPU tensors, and the call is made once, in ATen. A result of ``torch.compile``
    keeps its options, a mesh included, also where `fn` only calls it.

    For a result of ``dynaxla.device(..., preview=True)``, it reports the memory and the collectives
    of all that the call does with that device's tensors.
    """
    if isinstance(outlined := resident.by_name.get(str(target)), resident.OutlinedDevice):
        return outline.observe(outlined, functools.partial(fn, *args, **kwargs))
    if outlined:
        raise OptionError("preview takes a device that dynaxla.device made with preview=True")
    device = resolve({"device": target}).device if isinstance(target, str | torch.device) else ""
    if device.partition(":")[0] not in _TARGETS:
        known = ", ".join(map(repr, _TARGETS))
        raise OptionError(f"preview's target must be one of {known}, not {target!r}")
    original, stated = dynamo.uncompiled(fn)
    if stated or not reaches(_has_options, [fn, *args, *kwargs.values()], _SEARCH_DEPTH):
        compiled = _compiled_for(device, original, stated)
        return Preview(device, *explain.observe(compiled, args, kwargs))
    with (
        retargeting.retargeted(functools.partial(_compiled_for, device)),
        frame_hooks.beyond_recompile_limits(_EXTRA_GRAPHS, collections.Counter()),
    ):
        return Preview(device, *explain.observe(fn, args, kwargs))
