"""Run a bundle. Only its signature says how, so one that was saved long ago runs the same way."""

import builtins
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla import events
from dynaxla.bundles import arguments, store, trees
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import constant, evaluate
from dynaxla.compat import stablehlo, xla
from dynaxla.errors import CompilationError
from dynaxla.runtime import client, forks, transfer
from dynaxla.runtime.flags import compile_flags

Sizes = Mapping[str, int]

_live: "weakref.WeakSet[Bundle]" = weakref.WeakSet()
forks.keep_alive.append(lambda: _live)


def _region(shape: Sequence[Any], sizes: Sizes) -> tuple[slice, ...]:
    return tuple(slice(evaluate(dim, sizes)) for dim in shape)


def _padded(tensor: torch.Tensor, shape: Sequence[Any], capacities: Sizes) -> torch.Tensor:
    extent = [evaluate(dim, capacities) for dim in shape]
    if list(tensor.shape) == extent:
        return tensor.resolve_conj().resolve_neg().contiguous()
    padded = tensor.new_zeros(extent)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


class Bundle:
    """An exported model. Call it as the model was called; it computes no gradients."""

    def __init__(self, contents: store.Contents) -> None:
        self.signature, self._programs, self._weights = contents
        self._executables: dict[tuple[str, xla.Device], xla.LoadedExecutable] = {}
        self._lock = threading.Lock()
        _live.add(self)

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
        capacities = {
            name: next(bucket for bucket in spec["buckets"] if bucket >= sizes[name])
            for name, spec in signature["sizes"].items()
        }
        program = next(p for p in signature["programs"] if p["buckets"] == capacities)
        operands = [self._operand(o, inputs, sizes, capacities) for o in signature["operands"]]
        results = self._execute(program, operands, sizes)

        def read(spec: Mapping[str, Any]) -> Any:
            if "result" not in spec:
                return (
                    evaluate(spec["number"], sizes)
                    if "number" in spec
                    else constant(spec["constant"])
                )
            stored = results[spec["result"]]
            region = stored[_region(spec["shape"], sizes)]
            if region.shape == stored.shape:
                return stored
            return region.clone(memory_format=torch.contiguous_format)

        for spec in signature["writes"]:
            target = self._weights[spec["weight"]] if "weight" in spec else inputs[spec["input"]]
            target.copy_(read(spec))
        return trees.unflatten(signature["returns"], [read(spec) for spec in signature["outputs"]])

    def _operand(
        self, spec: Mapping[str, Any], inputs: Sequence[Any], sizes: Sizes, capacities: Sizes
    ) -> torch.Tensor:
        if "weight" in spec:
            return self._weights[spec["weight"]]
        if "input" in spec:
            shape = self.signature["inputs"][spec["input"]]["shape"]
            return _padded(inputs[spec["input"]].detach(), shape, capacities)
        if "seed" in spec:
            return torch.empty((), dtype=torch.int64, device="cpu").random_()
        dtype = getattr(torch, spec["dtype"])
        return torch.tensor(evaluate(spec["number"], sizes), dtype=dtype, device="cpu")

    def _execute(
        self, program: Mapping[str, Any], operands: list[torch.Tensor], sizes: Sizes
    ) -> list[torch.Tensor]:
        if forks.xla_is_lost:
            raise BundleError(
                "this process was forked after XLA had started, so it cannot run a bundle; "
                "start processes with the 'spawn' method"
            )
        forks.note_xla_started()
        if program["sizes"]:
            true_sizes = [sizes[name] for name in program["sizes"]]
            operands.append(torch.tensor(true_sizes, dtype=torch.int64, device="cpu"))
        device = client.device_for("cpu", torch.get_num_threads())
        buffers = [transfer.to_buffer(operand, device) for operand in operands]
        executable = self._executable(program["file"], device)
        results = [transfer.to_tensor(buffer) for buffer in executable.execute(buffers)]
        events.count("executions")
        if program["checks"] and (failure := int(results[-1])):
            check = program["checks"][failure - 1]
            kind = getattr(builtins, check["error"], None)
            is_error = isinstance(kind, type) and issubclass(kind, Exception)
            raise (kind if is_error else RuntimeError)(check["message"])  # type: ignore[misc]
        return results

    def _executable(self, file: str, device: xla.Device) -> xla.LoadedExecutable:
        with self._lock:
            if (file, device) not in self._executables:
                try:
                    text = stablehlo.from_portable(self._programs[file])
                    compiled = xla.compile_module(device, text, compile_flags("cpu"))
                except Exception as error:
                    raise CompilationError(f"XLA could not compile {file}\n{error}") from error
                events.count("xla_compiles")
                self._executables[file, device] = compiled
            return self._executables[file, device]


def load(path: str | os.PathLike[str]) -> Bundle:
    """Open the bundle in the folder `path`. Each bucket is compiled when a call first needs it."""
    return Bundle(store.read(path))
