"""Run a bundle's graph as a compiled function runs: with our kernels, and from the disk cache."""

import dataclasses
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla import devices, options, targets
from dynaxla.bundles import graphs
from dynaxla.bundles.store import Signature
from dynaxla.cache import entry, keys
from dynaxla.cache.entry import Entry, Header
from dynaxla.compat.frames import Frame
from dynaxla.compiler import disk
from dynaxla.compiler.records import GraphRecord
from dynaxla.ir.plan import Plan
from dynaxla.kernels.float_mode import is_flushing
from dynaxla.options import Options
from dynaxla.runtime.program import Program
from dynaxla.settings import Settings


class _Silent:
    def built(self, *_: Any) -> None:
        pass

    failed = built


def _planned(signature: Signature, text: bytes, chosen: Options) -> Plan | None:
    """From the cache if it is there, for planning imports much and takes seconds."""
    settings, cache = (
        Settings(kernels=chosen.kernels == "auto"),
        disk.is_on(chosen) and disk.current(),
    )
    parts = {"graph": keys.digest(text), "signature": keys.digest(repr(signature))}
    parts["rules"] = keys.digest(repr(graphs.foreign_rules()))
    parts |= keys.environment(
        settings,
        devices.native(targets.HOST, torch.get_num_threads(), is_flushing()).key_parts(),
        {},
    )
    key, start = entry.key_of(parts), time.time()
    if found := cache and cache.load(key)[0]:
        return pickle.loads(found.code)
    from dynaxla.bundles.replanning import plan_of

    if (plan := plan_of(signature, text, settings, chosen)) and cache:
        header = Header(
            f"{plan.name} (plan of a bundle)", "", parts, [], start, time.time() - start
        )
        cache.save(key, Entry.of(header, "", pickle.dumps(plan)))
    return plan


class Native:
    def __init__(self, signature: Signature, program: Program, weights: Mapping[str, Any]) -> None:
        specs = signature["graph"]["inputs"]
        self._program = program
        self._fixed = [weights.get(spec.get("weight")) for spec in specs]
        self._given = [(at, spec["input"]) for at, spec in enumerate(specs) if "input" in spec]
        self._written = [spec["input"] for spec in signature["writes"] if "input" in spec]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The leaves of the result. The writes have been made."""
        # The plan may write through views, which other strides would not allow.
        dense = {index: inputs[index].contiguous() for index in self._written}
        arguments = self._fixed.copy()
        for position, index in self._given:
            arguments[position] = dense.get(index, inputs[index])
        outputs = self._program(arguments)
        for index, tensor in dense.items():
            if tensor is not inputs[index]:
                inputs[index].copy_(tensor)
        return outputs


def link(signature: Signature, files: Mapping[str, bytes], weights: Mapping[str, Any]) -> Any:
    """A `Native`, or None if the bundle has no graph that means the same here."""
    graph = signature.get("graph")
    if not graph or graph["packed_for"] not in ("", torch.backends.cpu.get_cpu_capability()):
        return None
    buckets = tuple((name, tuple(spec["buckets"])) for name, spec in signature["sizes"].items())
    given = options.resolve()
    chosen = Options("error", axis_buckets=buckets, kernels=given.kernels, cache=given.cache)
    if not (plan := _planned(signature, files[graph["file"]], chosen)):
        return None
    record = GraphRecord(Frame(plan.name), dataclasses.replace(chosen, strict=True))
    record.axes = dict(graph["symbols"])
    return Native(signature, Program(plan, record, _Silent()), weights)
