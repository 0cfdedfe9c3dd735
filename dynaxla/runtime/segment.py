"""Run one segment: find its executable, pass tensors in, check for errors, take tensors out."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynaxla import events, pacing, targets
from dynaxla.compiler.executables import CheckFailed, Executable, Unloaded
from dynaxla.compiler.service import Request, SegmentCompiler
from dynaxla.devices import Device, transfer
from dynaxla.devices.transfer import BufferSpec, FromXla, ToXla
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Place, TensorType, Var
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import node_at, operand_symbols, padded_sizes
from dynaxla.runtime import aten, in_place, replay, seeded
from dynaxla.runtime.integers import IntegerRanges
from dynaxla.runtime.operands import Feed, Operand, Slots
from dynaxla.runtime.shardings import Shardings
from dynaxla.runtime.weights import resident
from dynaxla.runtime.weights.derived import DerivedValues
from dynaxla.settings import Settings

_MAX_REMEMBERED_SIZES = 1024


@dataclass(slots=True)
class Call:
    """Everything about a run that follows from the sizes."""

    executable: Executable
    feeds: list[Feed]
    transfers: list[tuple[int, int, ToXla]]
    """The position and the slot of each input that no feed supplies."""
    symbol_slots: list[int]
    symbols_to_xla: ToXla
    outputs: list[FromXla]
    charge: Callable[[], bool] | None = None
    """See `Offer`."""


class SegmentRunner:
    """`weights` are parameters and buffers. With `is_training`, autograd holds the inputs."""

    def __init__(
        self,
        compiler: SegmentCompiler,
        settings: Settings,
        weights: Collection[Var] = (),
        is_training: bool = False,
        is_first_graph: bool = True,
    ) -> None:
        self.compiler = compiler
        self.segment = segment = compiler.segment
        self.settings = self._traced_settings = settings
        self.target = targets.named(segment.target)
        self.followers: list[SegmentRunner] = []
        """Segments that will be run with the same sizes, and are worth compiling meanwhile."""
        self.shardings: Any = (
            Shardings(segment, compiler.options, is_first_graph) if compiler.options.mesh else None
        )
        self._weights, self._is_training = set(weights), is_training
        self._ranges = IntegerRanges.of(segment)
        self._output_slots = [var.index for var in segment.outputs]
        self._fixed_feeds: dict[Device, list[Feed]] = {}
        self._resident = DerivedValues(exact=False)
        self.forget_calls()

    def forget_calls(self) -> None:
        segment = self.compiler.segment
        types = [var.tensor for var in segment.outputs]
        strides = sizes.symbols_of(*(dim for t in types for dim in (*(t.strides or ()), t.offset)))
        slots = [segment.symbols[name].var.index for name in sorted({*segment.sizing, *strides})]
        calls: dict[tuple[Any, ...], Call] = {}
        # Replaced as one tuple, so that no thread looks up the new calls with an old key.
        self._calls = segment, slots, calls

    def _key(self, key_slots: list[int], slots: Slots) -> tuple[Any, ...]:
        state = torch.get_num_threads(), self.target.unguarded()
        return (*state, *map(slots.__getitem__, key_slots)) if key_slots else state

    def run(self, slots: Slots, slowdown: float = 0.0) -> None:
        """A warm-up gives a `slowdown` (see `Request`), which bypasses the remembered calls."""
        if self._ranges and not self._ranges.hold(slots):
            # An int is out of XLA's range. ATen gives eager's result, or its error.
            return self.run_in_aten(slots)
        if self.shardings:
            self.settings = self.shardings.follow(self.settings, slots)
        _, key_slots, calls = self._calls
        call = None if slowdown else calls.get(self._key(key_slots, slots))
        if call and (call.charge is None or call.charge()):
            return self._run(call, slots)
        return self._run_anew(slots, slowdown)

    def values(self, slots: Slots) -> dict[str, int]:
        return {name: slots[info.var.index] for name, info in self.segment.symbols.items()}

    def request(self, values: dict[str, int], slowdown: float = 0.0) -> Request:
        threads, unguarded = self._key([], [])
        return Request(values, threads, self.target.settings(self.settings, unguarded), slowdown)

    def request_for(self, slots: Slots, slowdown: float) -> Request:
        if self.shardings:
            self.settings = self.shardings.follow(self.settings, slots)
        return self.request(self.values(slots), slowdown)

    def _run_anew(self, slots: Slots, slowdown: float = 0.0) -> None:
        """Ask the compiler, whatever it answered for these sizes before."""
        values = self.values(slots)
        for follower in self.followers:
            if values.keys() >= set(follower.compiler.segment.sizing):
                follower.compiler.prefetch(follower.request(values, slowdown))
        executable, charge = self.compiler.offer(self.request(values, slowdown))
        if executable:
            call = self._call_of(executable, values)
            call.charge = charge
            self._remember(call, slots)
            with pacing.right_of_way() if charge else contextlib.nullcontext():
                if charge:
                    charge()
                self._run(call, slots)
            return
        self.compiler.record.served_in_aten += 1
        events.count("served_in_aten")
        with pacing.right_of_way():
            self._replay_with_xlas_draws(slots)

    def _count(self, call: Call) -> None:
        if call.charge:
            self.compiler.record.served_by_larger_bucket += 1
            events.count("served_by_larger_bucket")

    def _run(self, call: Call, slots: Slots) -> None:
        self._count(call)
        buffers, held = [None] * len(self.segment.inputs), []
        try:
            for feed in call.feeds:
                held.append(feed(slots, buffers))
            for position, index, to_xla in call.transfers:
                buffers[position] = to_xla(slots[index])
        except transfer.Unreadable:
            self.run_in_aten(slots)
            return
        if call.symbol_slots:
            buffers.append(call.symbols_to_xla([slots[index] for index in call.symbol_slots]))
        try:
            results = call.executable.run(buffers, call.outputs)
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
        replay.raise_eagers_error(self.segment, slots)
        raise error

    def _remember(self, call: Call, slots: Slots) -> None:
        if self._calls[0] is not self.compiler.segment:
            self.forget_calls()
        _, key_slots, calls = self._calls
        if len(calls) >= _MAX_REMEMBERED_SIZES:
            calls.clear()
        calls[self._key(key_slots, slots)] = call

    def _call_of(self, executable: Executable, values: dict[str, int]) -> Call:
        assert executable.record
        segment, device, variant = self.segment, executable.device, executable.record.variant
        padded = padded_sizes(segment.symbols, variant.sizing)
        specs: dict[tuple[Any, ...], BufferSpec] = {}

        def spec_of(var: Var) -> BufferSpec:
            """Memoized: a KV cache has many tensors of one type, and a new length at each token."""
            key = repr(var.type), var in segment.flat
            if key not in specs:
                specs[key] = BufferSpec.of(var.tensor, values, padded, key[1])
            return specs[key]

        splits = self.shardings.of_buffers(variant) if self.shardings else None
        has_fixed_feeds = device in self._fixed_feeds
        transfers, operands, own_feeds = [], [], []
        for position, var in enumerate(segment.inputs):
            if not isinstance(var.type, TensorType):
                to_xla = transfer.numbers_to_xla(NUMBER_TYPES[var.type], device)
                transfers.append((position, var.index, to_xla))
                continue
            is_fixed = bool(device.alignment) and in_place.is_fixed(var)
            if is_fixed and has_fixed_feeds:
                continue
            spec = spec_of(var)
            if self.shardings and splits:
                spec = self.shardings.split(var, spec, splits[position])
            to_xla = transfer.to_xla(spec, device)
            if is_fixed or device.is_remote:
                operands.append(Operand(position, var, spec, to_xla))
            elif device.alignment and in_place.can_view(spec):
                own_feeds.append(in_place.input_feed(Operand(position, var, spec, to_xla), device))
            else:
                transfers.append((position, var.index, to_xla))
        outputs = [transfer.from_xla(spec_of(var), device) for var in segment.outputs]
        if self.shardings:
            outputs = list(map(self.shardings.noting, segment.outputs, outputs))
        names = operand_symbols(segment.symbols, variant.sizing)
        return Call(
            executable,
            [*self._feeds(device, operands), *own_feeds],
            transfers,
            [segment.symbols[name].var.index for name in names],
            transfer.numbers_to_xla(torch.int64, device),
            outputs,
        )

    def _feeds(self, device: Device, operands: Sequence[Operand]) -> list[Feed]:
        """The feeds of `operands`. Those of fixed size are made once, for all executables."""
        if device.is_remote:
            facts = self._resident, device, operands, self._weights, self._is_training
            return [functools.partial(resident.feed, *facts)]
        if device not in self._fixed_feeds:
            weights = [operand for operand in operands if operand.var in self._weights]
            feeds = [in_place.input_feed(o, device) for o in operands if o.var not in self._weights]
            if weights:
                feeds.append(in_place.Weights(weights, device, self._is_training).feed)
            self._fixed_feeds[device] = feeds
        return self._fixed_feeds[device]

    @functools.cached_property
    def replay(self) -> aten.Step:
        """The segment's ops in ATen."""
        return replay.in_aten(self.segment)

    @functools.cached_property
    def _replay_with_xlas_draws(self) -> aten.Step:
        """Serves calls while XLA compiles. It draws XLA's numbers, so timing cannot change them.

        A draw that ATen cannot repeat bit for bit runs on XLA. That one op is quick to compile.
        """

        def step_for(node: Node) -> aten.Step:
            if node.seed is None or seeded.draws_as_xla(node):
                return aten.step_for(node, self.segment.symbols)
            part = self.compiler.for_part(replay.alone(self.segment, node))
            return SegmentRunner(part, self._traced_settings).run

        return replay.in_aten(self.segment, step_for)

    def run_in_aten(self, slots: Slots) -> None:
        """Run the segment's ops in ATen, and count each as a fallback."""
        self.replay(slots)
        for node in self.segment.nodes:
            if node.place is Place.XLA:
                events.count_op("fallback_ops", node.op.name)
