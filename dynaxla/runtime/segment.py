"""Run one segment: find its executable, pass tensors in, check for errors, take tensors out."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynaxla import events, targets
from dynaxla.compat import xla
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.service import SegmentCompiler
from dynaxla.ir import sizes
from dynaxla.ir.plan import Place, Sizing, TensorType, Var
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import node_at, operand_symbols, padded_sizes
from dynaxla.runtime import address_cache, aten, transfer
from dynaxla.runtime.aten import Slots
from dynaxla.runtime.host_replay import replay_on_host
from dynaxla.runtime.launch import CheckFailed, Unloaded, launch, read_failure
from dynaxla.runtime.transfer import BufferSpec, FromXla, Link, ToXla
from dynaxla.settings import Settings

_MAX_REMEMBERED_SIZES = 1024


@dataclass(slots=True)
class _Call:
    """Everything about a run that follows from the sizes."""

    executable: Executable
    weights: Callable[[Slots], list[xla.Buffer]]
    """The buffers of all inputs, with those of the weights filled in."""
    inputs: list[tuple[int, int, ToXla]]
    """The position and the slot of each other one."""
    outputs: list[FromXla]
    symbol_slots: list[int]
    symbols_to_xla: ToXla
    read_failure: Callable[[Sequence[xla.Buffer]], int] = read_failure


class SegmentRunner:
    """`weights` are the inputs whose dtype, sizes and strides Dynamo has just checked."""

    def __init__(
        self, compiler: SegmentCompiler, settings: Settings, weights: Collection[Var] = ()
    ) -> None:
        self.compiler = compiler
        self.segment = segment = compiler.segment
        self.settings = settings
        self.target = targets.named(segment.target)
        self._weights = weights
        self._output_slots = [var.index for var in segment.outputs]
        self._cached_inputs: dict[xla.Device, address_cache.SegmentInputs] = {}
        self._forget_calls()

    def _forget_calls(self) -> None:
        segment = self.compiler.segment
        types = [var.tensor for var in segment.outputs]
        strides = sizes.symbols_of(*(dim for t in types for dim in (*(t.strides or ()), t.offset)))
        slots = [segment.symbols[name].var.index for name in sorted({*segment.sizing, *strides})]
        calls: dict[tuple[Any, ...], _Call] = {}
        # One tuple, so that no thread reads these calls with an older key.
        self._calls = segment, slots, calls

    def _key(self, key_slots: list[int], slots: Slots) -> tuple[Any, ...]:
        return torch.get_num_threads(), self.target.unguarded(), *[slots[i] for i in key_slots]

    def __call__(self, slots: Slots) -> None:
        _, key_slots, calls = self._calls
        call = calls.get(self._key(key_slots, slots)) or self._prepare(slots)
        try:
            buffers = call.weights(slots)
            for position, index, to_xla in call.inputs:
                buffers[position] = to_xla(slots[index])
        except transfer.NoMemory:
            self.run_in_aten(slots)
            return
        if call.symbol_slots:
            buffers.append(call.symbols_to_xla([slots[index] for index in call.symbol_slots]))
        self.target.before_execution(self.segment.device)
        try:
            results = launch(
                self.segment.name, call.executable, buffers, call.outputs, call.read_failure
            )
        except Unloaded:
            self._prepare(slots)
            self(slots)
            return
        except torch.OutOfMemoryError:
            if not self.target.make_room():
                raise
            self(slots)
            return
        except CheckFailed as failure:
            error = failure.as_error()
            aten.name_the_line(error, node_at(self.segment, failure.check.location))
        else:
            for index, result in zip(self._output_slots, results, strict=True):
                slots[index] = result
            return
        # Eager's own error is the better one.
        if self.segment.device == targets.HOST:
            self._replay(slots)
        else:
            replay_on_host(self.segment, slots)
        raise error

    def sizing_for(self, slots: Slots) -> Sizing:
        return self._prepare(slots).executable.record.variant.sizing

    def _prepare(self, slots: Slots) -> _Call:
        segment, threads, unguarded = self.segment, *self._key([], slots)
        values = {name: slots[info.var.index] for name, info in segment.symbols.items()}
        settings = self.target.settings(self.settings, unguarded)
        executable = self.compiler.executable_for(values, threads, settings)
        call = self._call_of(executable, values)
        if self._calls[0] is not self.compiler.segment:
            self._forget_calls()
        _, key_slots, calls = self._calls
        if len(calls) >= _MAX_REMEMBERED_SIZES:
            calls.clear()
        calls[(threads, unguarded, *[slots[index] for index in key_slots])] = call
        return call

    def _call_of(self, executable: Executable, values: dict[str, int]) -> _Call:
        segment, sizing = self.segment, executable.record.variant.sizing
        link, padded = Link(self.target, executable.device), padded_sizes(segment.symbols, sizing)
        if (cached := self._cached_inputs.get(link.xla_device)) is None:
            cached = address_cache.SegmentInputs(segment.inputs, self._weights, link)
            self._cached_inputs[link.xla_device] = cached

        def to_xla(var: Var) -> ToXla:
            if not isinstance(var.type, TensorType):
                return transfer.numbers_to_xla(NUMBER_TYPES[var.type], segment.device, link)
            if var in cached.others:
                return cached.others[var]
            return transfer.to_xla(BufferSpec.of(var.type, values, padded), link)

        inputs = [(p, var) for p, var in enumerate(segment.inputs) if var not in cached.weights]
        outputs = [BufferSpec.of(var.tensor, values, padded) for var in segment.outputs]
        return _Call(
            executable,
            cached.weight_buffers,
            [(position, var.index, to_xla(var)) for position, var in inputs],
            [transfer.from_xla(spec, self.target.to_tensor) for spec in outputs],
            [segment.symbols[s].var.index for s in operand_symbols(segment.symbols, sizing)],
            transfer.numbers_to_xla(torch.int64, segment.device, link),
        )

    @functools.cached_property
    def _aten_steps(self) -> list[aten.Step]:
        return [aten.step_for(node, self.segment.symbols) for node in self.segment.nodes]

    def _replay(self, slots: Slots) -> Slots:
        slots = list(slots)
        for step in self._aten_steps:
            step(slots)
        return slots

    def run_in_aten(self, slots: Slots) -> None:
        """In XLA's place, and counted as such."""
        replayed = self._replay(slots)
        for index in self._output_slots:
            slots[index] = replayed[index]
        for node in self.segment.nodes:
            if node.place is Place.XLA:
                events.count_op("fallback_ops", node.op.name)
