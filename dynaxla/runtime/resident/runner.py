"""Run a compiled segment on resident tensors: buffers go in, and buffers come out."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dynaxla.compat import pjrt, private_use, xla
from dynaxla.compiler.executables import Executable, Unloaded
from dynaxla.devices import resident, transfer
from dynaxla.devices.hosts import Hosts
from dynaxla.devices.transfer import BufferSpec
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import TensorType, Var
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import node_at, operand_symbols, padded_sizes
from dynaxla.runtime.operands import Slots
from dynaxla.runtime.resident import agreement, batches, checks, transfers
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Held, Storage, storage_of
from dynaxla.runtime.segment import Call, SegmentRunner
from dynaxla.settings import Settings
from dynaxla.targets import HOST
from dynaxla.targets.pjrt import sharding


class _Tensor(NamedTuple):
    position: int
    var: Var
    spec: BufferSpec
    held: Held
    strides: tuple[int, ...]
    """If it is dense."""
    split: pjrt.Sharding = ()

    @staticmethod
    def of(position: int, var: Var, spec: BufferSpec, split: pjrt.Sharding = ()) -> "_Tensor":
        stored = (tuple(dims[axis] for axis in spec.order) for dims in (spec.shape, spec.extent))
        strides = layout.dense_strides(spec.shape, spec.order)
        return _Tensor(position, var, spec, Held(spec.dtype, *stored), strides, pjrt.trimmed(split))

    def is_all_of_storage(self, tensor: torch.Tensor) -> bool:
        strides, spec = tensor.stride(), self.spec
        is_dense = strides == self.strides or layout.is_dense(spec.shape, strides, spec.order)
        is_plain = not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg())
        return is_dense and is_plain and tensor.nbytes == storage_of(tensor).nbytes


@dataclasses.dataclass(slots=True)
class _ResidentCall(Call):
    operands: Sequence[_Tensor] = ()
    results: Sequence[_Tensor] = ()
    splits: dict[torch.Size, pjrt.Sharding] | None = None
    """Of the results, by their shapes. Known after the first run."""


class _Splits:
    """Each call has the executable for how its inputs are split."""

    def __init__(self, runner: "ResidentRunner") -> None:
        self._runner = runner
        self.of_inputs: dict[Var, pjrt.Sharding] = {}
        self.models: dict[int, tuple[_Splits, Var]] = {}
        """For a gradient, by position: the input of a forward segment that it is split like."""
        self.forwards: list[_Splits] = []
        self.of_results: Mapping[torch.Size, pjrt.Sharding] = {}

    def _of(self, tensor: torch.Tensor) -> pjrt.Sharding:
        """The zero gradient of an unused result, such as the logits, is split as that was."""
        if storage_of(tensor).is_blank:
            for forward in self.forwards:
                if split := forward.of_results.get(tensor.shape):
                    return split
        return storages.sharding_of(tensor)

    def follow(self, settings: Settings, slots: Slots) -> Settings:
        self.of_inputs = {
            var: self._of(slots[var.index]) if self._runner.is_resident(var) else ()
            for var in self._runner.segment.inputs
        }
        results = tuple(
            (at, other.of_inputs.get(var, ())) for at, (other, var) in self.models.items()
        )
        inputs = tuple(self.of_inputs.values())
        stated: dict[str, Any] = {"shardings": inputs, "result_shardings": results}
        if not stated.items() <= vars(settings).items():
            self._runner.forget_calls()
            return sharding.ShardedSettings(**vars(settings) | stated)
        return settings


class ResidentRunner(SegmentRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._device = resident.by_name[self.segment.device]
        self._donated = dict(self.segment.donations)
        self.shardings = _Splits(self) if self.target.mesh else None

    def is_resident(self, var: Var) -> bool:
        return isinstance(var.type, TensorType) and var.type.device != HOST

    def split_like(self, forward: "ResidentRunner", gradients: Sequence[tuple[Var, Any]]) -> None:
        """Otherwise XLA may leave a split weight's gradient whole on every device."""
        self.shardings.forwards.append(forward.shardings)
        inputs = set(forward.segment.inputs)
        positions = {var: position for position, var in enumerate(self.segment.outputs)}
        for var, gradient in gradients:
            is_ours = var in inputs and isinstance(gradient, Var) and gradient in positions
            if is_ours and sizes.same_shape(var.tensor.shape, gradient.tensor.shape):
                self.shardings.models[positions[gradient]] = forward.shardings, var

    def run(self, slots: Slots, slowdown: float = 0.0) -> None:
        self._device.require_usable()
        with storages.lock, private_use.without_modes():
            batches.end()
            if not (others := self._device.hosts):
                super().run(slots, slowdown)
                return
            lineage = self._agree(others, slots)
            super().run(slots, slowdown)
            for var in filter(self.is_resident, self.segment.outputs):
                storage_of(slots[var.index]).lineage = lineage

    @functools.cached_property
    def _node_texts(self) -> list[str]:
        return list(map(agreement.node_text, self.segment.nodes))

    def _agree(self, others: Hosts, slots: Slots) -> str:
        """Return the lineage of its results. Shapes come first, for they tell a user most."""
        seeded = [node.seed for node in self.segment.nodes if node.seed]
        given = [(var, slots[var.index]) for var in self.segment.inputs if var not in seeded]
        tensors = [x for _, x in given if isinstance(x, torch.Tensor)]
        facts = ["a compiled graph", *(agreement.type_text(x.dtype, x.shape) for x in tensors)]
        facts += self._node_texts
        is_split = False
        for var, value in given:
            if self.is_resident(var):
                facts += [agreement.storage_text(storage := storage_of(value))]
                facts += [agreement.number_text(value.storage_offset())]
                is_split |= bool(storage.split)
            elif isinstance(value, torch.Tensor):
                facts.append(agreement.values_text(value))
            else:
                facts.append(agreement.number_text(value))
        own = [slots[var.index] for var in seeded]
        lineage, seeds = agreement.before_call(others, facts, is_split, own)
        for var, seed in zip(seeded, seeds, strict=True):
            slots[var.index] = seed
        return lineage

    def _call_of(self, executable: Executable, values: Mapping[str, int]) -> Call:
        assert executable.record
        segment, device, variant = self.segment, self._device, executable.record.variant
        padded = padded_sizes(segment.symbols, variant.sizing)
        splits = sharding.of_buffers(segment, variant.sizing, variant.settings, self.target.mesh)
        uploads, operands = [], []
        for position, var in enumerate(segment.inputs):
            if not isinstance(var.type, TensorType):
                to_xla = transfer.numbers_to_xla(NUMBER_TYPES[var.type], device)
                uploads.append((position, var.index, to_xla))
                continue
            spec = BufferSpec.of(var.type, values, padded)
            if self.is_resident(var):
                operands.append(_Tensor.of(position, var, spec, splits[position]))
            else:
                uploads.append((position, var.index, transfer.to_xla(spec, device)))
        results = [
            _Tensor.of(position, var, BufferSpec.of(var.tensor, values, padded))
            for position, var in enumerate(segment.outputs)
        ]
        names = operand_symbols(segment.symbols, variant.sizing)
        symbol_slots = [segment.symbols[name].var.index for name in names]
        to_xla = transfer.numbers_to_xla(torch.int64, device)
        return _ResidentCall(
            executable, [], uploads, symbol_slots, to_xla, [], None, operands, results
        )

    def _source(self, operand: _Tensor, tensor: torch.Tensor, is_shared: bool) -> Storage:
        """A storage whose buffer is as the executable wants it, or will be after a flush."""
        spec, storage = operand.spec, transfers.prepare(tensor)
        if not tensor.numel():
            empty = storages.allocate(self._device, operand.held)
            empty.take(
                self._device.put(
                    torch.empty(operand.held.extent, dtype=spec.dtype, device=HOST), operand.split
                )
            )
            return empty
        is_ready = (storage.held, storage.split) == (operand.held, operand.split)
        if (
            is_ready
            and not is_shared
            and not storage.is_blank
            and operand.is_all_of_storage(tensor)
        ):
            return storage
        if spec.shape != spec.extent and operand.var not in self._weights:
            transfers.spread(tensor)
        return transfers.relayout(tensor, spec.order, spec.extent, operand.split)

    def _gather(self, operands: Sequence[_Tensor], slots: Slots) -> dict[Var, Storage]:
        """One execution makes all the copies that are needed. A weight keeps its new layout."""
        tensors = [slots[operand.var.index] for operand in operands]
        uses = collections.Counter(id(storage_of(t)) for t in tensors) if self._donated else {}
        sources, moved = {}, []
        for operand, tensor in zip(operands, tensors, strict=True):
            var, own = operand.var, storage_of(tensor)
            if tensor.dtype is not operand.spec.dtype or tensor.shape != operand.spec.shape:
                raise transfer.Unreadable
            # XLA refuses a buffer that is both donated and read.
            is_shared = var in self._donated and uses[id(own)] > 1
            sources[var] = self._source(operand, tensor, is_shared)
            is_state = var in self._weights or var in self._donated
            if sources[var] is not own and is_state and not uses.get(id(own), 1) > 1:  # noqa: SIM102
                if operand.is_all_of_storage(tensor) and tensor.numel():
                    moved.append((var, own))
        batches.flush()
        for var, own in moved:
            if all(source is not own for source in sources.values()):
                own.held = sources[var].held
                own.take(sources[var].buffer)
                sources[var] = own
        return sources

    def _tensor(self, result: _Tensor, buffer: xla.Buffer) -> torch.Tensor:
        spec, storage = result.spec, storages.allocate(self._device, result.held, is_checked=False)
        if 0 not in spec.shape:
            storage.take(buffer)
        strides = spec.strides or result.strides
        if not spec.offset and layout.is_dense(spec.shape, strides, spec.order):
            return storage.view(spec.dtype, spec.shape, strides)
        dense = storage.view(spec.dtype, spec.shape, result.strides)
        tensor = storages.blank(self._device, spec.dtype, spec.shape, strides, spec.offset)
        distinct = [
            n if stride else min(n, 1) for n, stride in zip(spec.shape, strides, strict=True)
        ]
        tensor.as_strided(distinct, strides).copy_(dense.as_strided(distinct, result.strides))
        return tensor

    def _run(self, call: Any, slots: Slots) -> None:
        self._count(call)
        try:
            sources = self._gather(call.operands, slots)
        except transfer.Unreadable:
            self.run_in_aten(slots)
            return
        buffers = [None] * len(self.segment.inputs)
        for operand in call.operands:
            buffers[operand.position] = sources[operand.var].buffer
        for position, index, to_xla in call.transfers:
            buffers[position] = to_xla(slots[index])
        if call.symbol_slots:
            buffers.append(call.symbols_to_xla([slots[index] for index in call.symbol_slots]))
        try:
            new = checks.launch(call.executable, buffers, bool(self._donated), self._place_of)
        except Unloaded:
            self._run_anew(slots)
            return
        by_var = dict(zip(self.segment.outputs, new, strict=True))
        for written, output in self._donated.items():
            if sources[written] is storage_of(tensor := slots[written.index]):
                sources[written].take(by_var.pop(output))
                # The write-back then copies it to itself, which only counts a new version.
                slots[output.index] = tensor
        for result in call.results:
            if result.var in by_var:
                slots[result.var.index] = self._tensor(result, by_var[result.var])
        if self.shardings:
            if call.splits is None:
                made = (slots[result.var.index] for result in reversed(call.results))
                call.splits = {x.shape: own for x in made if (own := storages.sharding_of(x))}
            self.shardings.of_results = call.splits

    def _place_of(self, check: Any) -> str:
        return node_at(self.segment, check.location).describe()
