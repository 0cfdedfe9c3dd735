"""Run a bundle: its graph if that can be planned here, and otherwise its StableHLO programs."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla import devices, hlo, targets
from dynaxla.bundles import arguments, native, store, trees
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import constant, evaluate
from dynaxla.compat import xla
from dynaxla.compiler import standalone
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.once import BuiltOnce
from dynaxla.compiler.records import Variant
from dynaxla.devices import Device, forks, transfer
from dynaxla.devices.transfer import BufferSpec
from dynaxla.ir.plan import Sizing
from dynaxla.kernels.float_mode import is_flushing
from dynaxla.lowering.table import PORTABLE
from dynaxla.settings import Settings

Sizes = Mapping[str, int]

_TARGET = targets.named(PORTABLE)


def _buffer_spec(spec: Mapping[str, Any], sizes: Sizes, capacities: Sizes) -> BufferSpec:
    shape, extent = (
        tuple(evaluate(n, each) for n in spec["shape"]) for each in (sizes, capacities)
    )
    dtype = getattr(torch, spec["dtype"])
    return BufferSpec(dtype, shape, extent, tuple(range(len(shape))))


def _result(
    spec: Mapping[str, Any], sizes: Sizes, device: Device, buffer: xla.Buffer
) -> torch.Tensor:
    """Take the padded shape from the buffer: for ``n - m``, the buckets do not give it."""
    padded = _buffer_spec(spec, sizes, sizes)._replace(extent=tuple(buffer.shape))
    return transfer.from_xla(padded, device)(buffer)


class Bundle:
    """An exported model. Call it as the model was called; it computes no gradients."""

    def __init__(self, contents: store.Contents) -> None:
        self.signature, self._programs, self._weights = contents
        self._executables = BuiltOnce[tuple[str, Device]]()

    @functools.cached_property
    def _native(self) -> native.Native | None:
        return native.link(self.signature, self._programs, self._weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own, and compiles again."""
        return Bundle, ((self.signature, self._programs, self._weights),)

    def __repr__(self) -> str:
        inputs = ", ".join(spec["name"] for spec in self.signature["inputs"])
        buckets = {name: spec["buckets"] for name, spec in self.signature["sizes"].items()}
        return f"<Bundle {self.signature['name']}({inputs}), buckets {buckets}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder `path`. It may be new or empty, or hold a bundle to replace."""
        store.write(path, (self.signature, self._programs, self._weights))

    @torch.no_grad()
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self.signature
        inputs = arguments.flatten(signature, args, kwargs)
        sizes = arguments.sizes_of(signature, inputs)
        if forks.xla_is_lost:
            raise BundleError(
                "this process was forked after XLA had started, so it cannot run a bundle; "
                "start processes with the 'spawn' method"
            )
        if self._native:
            return trees.unflatten(signature["returns"], self._native(inputs))
        capacities = {
            name: next(bucket for bucket in spec["buckets"] if bucket >= sizes[name])
            for name, spec in signature["sizes"].items()
        }
        program = next(p for p in signature["programs"] if p["buckets"] == capacities)
        results = self._execute(program, inputs, sizes, capacities)

        def read(spec: Mapping[str, Any]) -> Any:
            if "result" in spec:
                return results[spec["result"]]
            return (
                evaluate(spec["number"], sizes) if "number" in spec else constant(spec["constant"])
            )

        for spec in signature["writes"]:
            target = self._weights[spec["weight"]] if "weight" in spec else inputs[spec["input"]]
            target.copy_(read(spec))
        return trees.unflatten(signature["returns"], [read(spec) for spec in signature["outputs"]])

    def _operand(
        self,
        spec: Mapping[str, Any],
        inputs: Sequence[Any],
        sizes: Sizes,
        capacities: Sizes,
        device: Device,
    ) -> xla.Buffer:
        if "weight" in spec:
            return device.put(self._weights[spec["weight"]])
        if "input" in spec:
            described = self.signature["inputs"][spec["input"]]
            to_xla = transfer.to_xla(_buffer_spec(described, sizes, capacities), device)
            return to_xla(inputs[spec["input"]].detach())
        if "seed" in spec:
            return device.put(torch.empty((), dtype=torch.int64, device=targets.HOST).random_())
        to_xla = transfer.numbers_to_xla(getattr(torch, spec["dtype"]), device)
        return to_xla(evaluate(spec["number"], sizes))

    def _execute(
        self, program: Mapping[str, Any], inputs: Sequence[Any], sizes: Sizes, capacities: Sizes
    ) -> list[torch.Tensor]:
        signature, threads = self.signature, torch.get_num_threads()
        device = devices.native(targets.HOST, threads, is_flushing())
        buffers = [
            self._operand(o, inputs, sizes, capacities, device) for o in signature["operands"]
        ]
        if program["sizes"]:
            to_xla = transfer.numbers_to_xla(torch.int64, device)
            buffers.append(to_xla([sizes[name] for name in program["sizes"]]))
        specs = {
            s["result"]: s for s in signature["outputs"] + signature["writes"] if "result" in s
        }
        outputs = [functools.partial(_result, specs[n], sizes, device) for n in range(len(specs))]
        build = functools.partial(self._compile, program, device, threads)
        return self._executables.run((program["file"], device), build, buffers, outputs)

    def _compile(self, program: Mapping[str, Any], device: Device, threads: int) -> Executable:
        variant = Variant(Sizing(), threads, Settings(flushes_denormals=is_flushing()))
        name, code = (
            f"{self.signature['name']} ({program['file']})",
            self._programs[program["file"]],
        )
        checks = [hlo.Check(c["error"], c["message"], "") for c in program["checks"]]
        return standalone.build(
            name, code, checks, device, variant, _TARGET.flags(variant.settings)
        )


def load(path: str | os.PathLike[str]) -> Bundle:
    """Open the bundle in the folder `path`. Each bucket is compiled when a call first needs it."""
    return Bundle(store.read(path))
