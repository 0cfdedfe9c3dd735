"""Run one segment: find its executable, pass tensors in, check for errors, take tensors out."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynaxla import events, pacing, targets
from dynaxla.compat import xla
from dynaxla.compiler import warming
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.service import SegmentCompiler
from dynaxla.ir import sizes
from dynaxla.ir.plan import Place, Segment, Sizing, TensorType, Var
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import node_at, operand_symbols, padded_sizes
from dynaxla.runtime import address_cache, aten, transfer
from dynaxla.runtime.aten import Slots
from dynaxla.runtime.host_replay import replay_on_host
from dynaxla.runtime.launch import CheckFailed, Unloaded, launch, read_failure
from dynaxla.runtime.stand_in import StandIn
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
        self.settings = self._traced_settings = settings
        self.target = targets.named(segment.target)
        self._weights = weights
        self._output_slots = [var.index for var in segment.outputs]
        self._cached_inputs: dict[xla.Device, address_cache.SegmentInputs] = {}
        self.followers: list[SegmentRunner] = []
        """Segments that will be run with the same sizes, and are worth compiling meanwhile."""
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
        return torch.get_num_threads(), self.target.unguarded(), *map(slots.__getitem__, key_slots)

    def __call__(self, slots: Slots) -> None:
        _, key_slots, calls = self._calls
        if call := calls.get(self._key(key_slots, slots)):
            self._run(call, slots)
        else:
            self._run_anew(slots)

    def _run_anew(self, slots: Slots) -> None:
        """Ask the compiler, whatever it answered for these sizes before."""
        values, threads, settings = self._request(self._values(slots))
        for follower in self.followers:
            if values.keys() >= set(follower.compiler.segment.sizing):
                follower.compiler.prefetch(*follower._request(values))
        executable, is_final = self.compiler.offer(values, threads, settings)
        if executable and is_final:
            self._run(self._remember(executable, values, slots), slots)
            return
        record = self.compiler.record
        with pacing.right_of_way():
            if executable:
                record.served_by_larger_bucket += 1
                events.count("served_by_larger_bucket")
                self._run(self._call_of(executable, values), slots)
            else:
                record.served_in_aten += 1
                events.count("served_in_aten")
                self._stand_in(slots)

    def run_for_warm_up(self, slots: Slots) -> None:
        probe = warming.probe.get()
        if probe and not probe.compiles:
            self.compiler.observe(self._values(slots))
            self._take_outputs(self._replay(slots), slots)
        else:
            # The compiler is to see these sizes, even if they have been here before.
            self._forget_calls()
            self(slots)

    def is_ready(self, values: dict[str, int]) -> bool:
        """Whether a call with these sizes would find its executable, as far as they tell."""
        is_known = values.keys() >= set(self.compiler.segment.sizing)
        return not is_known or self.compiler.has_ready(*self._request(values))

    def _run(self, call: _Call, slots: Slots) -> None:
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
                self.segment.name,
                self.target,
                call.executable,
                buffers,
                call.outputs,
                call.read_failure,
            )
        except Unloaded:
            self._run_anew(slots)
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
        request = self._request(self._values(slots))
        return self.compiler.executable_for(*request).record.variant.sizing

    def _values(self, slots: Slots) -> dict[str, int]:
        return {name: slots[info.var.index] for name, info in self.segment.symbols.items()}

    def _request(self, values: dict[str, int]) -> tuple[dict[str, int], int, Settings]:
        threads, unguarded = self._key([], [])
        return values, threads, self.target.settings(self.settings, unguarded)

    def _remember(self, executable: Executable, values: dict[str, int], slots: Slots) -> _Call:
        call = self._call_of(executable, values)
        if self._calls[0] is not self.compiler.segment:
            self._forget_calls()
        _, key_slots, calls = self._calls
        if len(calls) >= _MAX_REMEMBERED_SIZES:
            calls.clear()
        calls[self._key(key_slots, slots)] = call
        return call

    def _call_of(self, executable: Executable, values: dict[str, int]) -> _Call:
        segment, sizing = self.segment, executable.record.variant.sizing
        link, padded = Link(self.target, executable.device), padded_sizes(segment.symbols, sizing)
        if (cached := self._cached_inputs.get(link.xla_device)) is None:
            cached = address_cache.SegmentInputs(segment.inputs, self._weights, link)
            self._cached_inputs[link.xla_device] = cached

        specs: dict[tuple[Any, ...], BufferSpec] = {}

        def spec_of(var: Var) -> BufferSpec:
            """A cache has many tensors of one type, and a new length for each token."""
            key = repr(var.type), var in segment.flat
            if key not in specs:
                specs[key] = BufferSpec.of(var.tensor, values, padded, key[1])
            return specs[key]

        def to_xla(var: Var) -> ToXla:
            if not isinstance(var.type, TensorType):
                return transfer.numbers_to_xla(NUMBER_TYPES[var.type], segment.device, link)
            if var in cached.others:
                return cached.others[var]
            return transfer.to_xla(spec_of(var), link)

        inputs = [(p, var) for p, var in enumerate(segment.inputs) if var not in cached.weights]
        return _Call(
            executable,
            cached.weight_buffers,
            [(position, var.index, to_xla(var)) for position, var in inputs],
            [transfer.from_xla(spec_of(v), self.target.to_tensor) for v in segment.outputs],
            [segment.symbols[s].var.index for s in operand_symbols(segment.symbols, sizing)],
            transfer.numbers_to_xla(torch.int64, segment.device, link),
        )

    @functools.cached_property
    def _aten_steps(self) -> list[aten.Step]:
        return [aten.step_for(node, self.segment.symbols) for node in self.segment.nodes]

    @functools.cached_property
    def _stand_in(self) -> StandIn:
        def on_xla(part: Segment) -> SegmentRunner:
            return type(self)(self.compiler.for_part(part), self._traced_settings)

        return StandIn(self.segment, on_xla)

    def _take_outputs(self, replayed: Slots, slots: Slots) -> None:
        for index in self._output_slots:
            slots[index] = replayed[index]

    def _replay(self, slots: Slots) -> Slots:
        slots = list(slots)
        for step in self._aten_steps:
            step(slots)
        return slots

    def run_in_aten(self, slots: Slots) -> None:
        """In XLA's place, and counted as such."""
        self._take_outputs(self._replay(slots), slots)
        for node in self.segment.nodes:
            if node.place is Place.XLA:
                events.count_op("fallback_ops", node.op.name)
