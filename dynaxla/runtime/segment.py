"""Run one segment: find its executable, pass tensors in, check for errors, take tensors out."""

import builtins
import functools
import re
import threading
from dataclasses import dataclass
from typing import NoReturn

import torch

from dynaxla import events
from dynaxla.compat import xla
from dynaxla.compiler import records
from dynaxla.compiler.buckets import Ladder
from dynaxla.compiler.executables import Executable, Supplier, clock
from dynaxla.compiler.records import GraphRecord, SegmentRecord
from dynaxla.diagnostics import recompiles, repro
from dynaxla.errors import CompilationError
from dynaxla.ir import sizes
from dynaxla.ir.plan import Graph, Segment, Sizing, TensorType, Var
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import StaysExact, node_at, operand_symbols, padded_sizes
from dynaxla.passes.padding import reason_for_exact
from dynaxla.runtime import aten, client, cuda, forks, steady, transfer
from dynaxla.runtime.aten import Slots

_MAX_REMEMBERED_SIZES = 1024
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")


@dataclass(slots=True)
class _Call:
    """Everything about a run that follows from the sizes."""

    executable: Executable
    device: xla.Device
    inputs: list[tuple[int, transfer.Importer]]
    outputs: list[tuple[int, transfer.Exporter]]
    symbol_slots: list[int]


class SegmentRunner:
    def __init__(self, segment: Segment, graph: GraphRecord) -> None:
        self.segment = segment
        self.graph = graph
        self.record = SegmentRecord(segment)
        self.ladder = Ladder(segment, graph.options)
        self.supplier = Supplier(segment, graph.options)
        self.executables: dict[tuple[Sizing, int], Executable] = {}
        self.calls: dict[tuple[int, ...], _Call] = {}
        self.steady_importers: dict[tuple[Var, xla.Device], transfer.Importer] = {}
        self.lock = threading.Lock()
        self._find_key_slots()

    def _find_key_slots(self) -> None:
        types = [var.tensor for var in self.segment.outputs]
        layouts = sizes.symbols_of(*(dim for t in types for dim in (*(t.strides or ()), t.offset)))
        names = sorted({*self.segment.sizing, *layouts})
        self.key_slots = [self.segment.symbols[name].var.index for name in names]

    def __call__(self, slots: Slots) -> None:
        key = (torch.get_num_threads(), *[slots[index] for index in self.key_slots])
        call = self.calls.get(key) or self._prepare(slots)
        while (loaded := call.executable.loaded) is None:
            call = self._prepare(slots)
        executable = call.executable
        executable.last_used = next(clock)
        buffers = [to_buffer(slots[index]) for index, to_buffer in call.inputs]
        if call.symbol_slots:
            values = [slots[index] for index in call.symbol_slots]
            vector = torch.tensor(values, dtype=torch.int64, device=self.segment.device)
            buffers.append(transfer.to_buffer(vector, call.device))
        if self.segment.device != "cpu":
            cuda.wait_for_torch(self.segment.device)
        try:
            results = xla.execute(loaded, buffers, executable.result_makers)
            events.count("executions")
            executable.record.runs += 1
            if executable.checks and (failure := transfer.to_tensor(results[-1]).item()):
                self._raise(executable, int(failure), slots)
            for (index, to_tensor), result in zip(call.outputs, results, strict=False):
                slots[index] = to_tensor(result)
        except RuntimeError as error:
            if _OUT_OF_MEMORY.search(str(error)):
                message = f"XLA ran out of memory in {self.segment.name}: {error}"
                raise torch.OutOfMemoryError(message) from None
            raise

    def sizing_for(self, slots: Slots) -> Sizing:
        return self._prepare(slots).executable.record.sizing

    def _prepare(self, slots: Slots) -> _Call:
        segment, threads = self.segment, torch.get_num_threads()
        values = {name: slots[info.var.index] for name, info in segment.symbols.items()}
        forks.note_xla_started()
        device = client.device_for(segment.device, threads)
        with self.lock:
            sizing, executable = self._executable(values, device, threads)
            padded = padded_sizes(segment.symbols, sizing)
            call = _Call(
                executable,
                device,
                [(v.index, self._importer(v, values, padded, device)) for v in segment.inputs],
                [(v.index, transfer.exporter(v.tensor, values, padded)) for v in segment.outputs],
                [segment.symbols[s].var.index for s in operand_symbols(segment.symbols, sizing)],
            )
            if len(self.calls) >= _MAX_REMEMBERED_SIZES:
                del self.calls[next(iter(self.calls))]
            self.calls[(threads, *[slots[index] for index in self.key_slots])] = call
        return call

    def _importer(
        self, var: Var, values: dict[str, int], padded: dict[str, Dim], device: xla.Device
    ) -> transfer.Importer:
        if kept := self.steady_importers.get((var, device)):
            return kept
        if not isinstance(var.type, TensorType):
            return transfer.number_importer(NUMBER_TYPES[var.type], self.segment.device, device)
        if steady.can_keep(var.type):
            return self.steady_importers.setdefault(
                (var, device), steady.importer(var.type, device)
            )
        return transfer.importer(var.type, values, padded, device)

    def _executable(
        self, values: dict[str, int], device: xla.Device, threads: int
    ) -> tuple[Sizing, Executable]:
        segment = self.segment
        self.executables = {k: e for k, e in self.executables.items() if e.loaded is not None}
        while True:
            compiled = [sizing for sizing, count in self.executables if count == threads]
            sizing = self.ladder.choose({name: values[name] for name in segment.sizing}, compiled)
            if executable := self.executables.get((sizing, threads)):
                return sizing, executable
            try:
                executable = self.supplier.get(sizing, device, threads)
            except CompilationError as error:
                whole = Graph(segment.inputs, segment.nodes, segment.outputs)
                case = repro.Case(whole, values, dict(sizing.capacities))
                repro.attach(error, case, self.graph.options)
                raise
            except StaysExact as needed:
                # At this capacity a rule asked something that its trial did not.
                segment.exact |= dict.fromkeys(needed.symbols, reason_for_exact(needed.node))
                segment.sizing = tuple(sorted({*segment.sizing, *needed.symbols}))
                self.calls.clear()
                self._find_key_slots()
            else:
                self.executables[sizing, threads] = executable
                recompiles.note_executable(self.graph, self.record, executable.record, values)
                records.announce(self.graph)
                return sizing, executable

    @functools.cached_property
    def _aten_steps(self) -> list[aten.Step]:
        return [aten.step_for(node, self.segment.symbols) for node in self.segment.nodes]

    def run_in_aten(self, slots: Slots) -> None:
        for step in self._aten_steps:
            step(slots)

    def _raise(self, executable: Executable, failure: int, slots: Slots) -> NoReturn:
        """Raise eager's own error by running the segment in ATen, or else the check's."""
        check = executable.checks[failure - 1]
        self.run_in_aten(list(slots))
        error = getattr(builtins, check.error)(check.message)
        aten.name_the_line(error, node_at(self.segment, check.location))
        raise error
