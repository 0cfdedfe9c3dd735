"""Move the elementwise ops that follow a many-row product into its kernel."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.graph import Block, Instruction, live_ops
from dynaxla.hlo.rewriting import behind, live_blocks, rebuild
from dynaxla.kernels import library
from dynaxla.kernels.epilogue import MOST_READS, OPERATIONS, Epilogue, Read, Step
from dynaxla.kernels.formats import FORMATS
from dynaxla.kernels.gemm import Gemm
from dynaxla.targets.cpu.narrow import as_stored

_FLOATS = (hlo.f32, hlo.bf16, hlo.f16)
_MOST_OPS = 64


def _operation(op: Instruction) -> str:
    return op.attributes["comparison_direction"].member if op.name == "compare" else op.name


def _keeps_values(op: Instruction) -> bool:
    """The second is a `hlo.fence`."""
    is_fence = op.name == "reduce_precision" and op.attributes["mantissa_bits"] >= 23
    return op.name == "reshape" or (is_fence and op.attributes["exponent_bits"] >= 8)


def _can_compute(op: Instruction) -> bool:
    if _keeps_values(op):
        return True
    if _operation(op) not in OPERATIONS:
        return False
    result, operand = op.results[0].dtype, op.operands[-1].dtype
    if op.name == "convert" and operand is hlo.i32:
        return result is hlo.f32
    return operand in _FLOATS and (result in _FLOATS or op.name == "compare")


def _source(x: Value, columns: int) -> tuple[Value, Read] | None:
    """What a kernel reads for `x`, which has an element for each of the product's."""
    x, has_rows, has_columns = behind(x, ["reshape"]).buffer, True, True
    if x.op.name == "broadcast_in_dim":
        extent, kept = x.extent, x.op.attributes["broadcast_dimensions"]
        x = x.op.operands[0].buffer
        long = [axis for axis, length in zip(kept, x.extent, strict=True) if length > 1]
        if long != sorted(long):
            return None
        from_first = math.prod(extent[long[0] :]) if long else 0
        to_last = math.prod(extent[: long[-1] + 1]) if long else 0
        has_columns = x.volume == from_first == columns
        has_rows = x.volume == to_last == math.prod(extent) // columns
        if long and has_rows == has_columns:
            return None
    x = as_stored(x).buffer
    return (x, Read(x.dtype.name, has_rows, has_columns)) if x.dtype.name in FORMATS else None


class _Chain:
    """The longest run of ops after a product, of which only the last is read elsewhere."""

    def __init__(self, product: Instruction, kernel: Gemm, position: Mapping[Instruction, int]):
        self.product, self.kernel, self.position = product, kernel, position
        self.numbers = {product: 0}
        """Of the step that gives each op's value."""
        self.steps: list[Read | Step] = []
        self.operands: list[Value] = []
        self.last, self.step_count = product, 0

    def _read(self, x: Value) -> bool:
        """Adds a step, if it can."""
        if not (found := _source(x, self.product.results[0].extent[-1])):
            return False
        source, read = found
        # To wait for a large value would keep the product's operands in memory for longer.
        made = self.position.get(behind(source, ["reshape"]).op, -1)
        is_late = read.has_rows and read.has_columns and made > self.position[self.product]
        if is_late or len(self.operands) == MOST_READS:
            return False
        self.operands.append(source)
        self.steps.append(read)
        return True

    def _add(self, op: Instruction) -> bool:
        if op not in self.position or not _can_compute(op):
            return False
        arguments = []
        for x in op.operands:
            if x.op in self.numbers:
                arguments.append(self.numbers[x.op])
            elif self._read(x):
                arguments.append(len(self.steps))
            else:
                return False
        if not _keeps_values(op):
            self.steps.append(Step(op.results[0].dtype.name, _operation(op), tuple(arguments)))
        self.numbers[op] = arguments[0] if _keeps_values(op) else len(self.steps)
        return True

    def grow(
        self, readers: Mapping[Instruction, set[Instruction]], taken: set[Instruction]
    ) -> None:
        pending = set(readers[self.product])
        while pending and len(self.numbers) < _MOST_OPS:
            op = min(pending, key=lambda op: self.position.get(op, math.inf))
            if op in taken or not self._add(op):
                return
            pending.remove(op)
            is_last_step = op.name != "reshape" and self.numbers[op] == len(self.steps)
            if not pending and op.results[0].dtype in _FLOATS and is_last_step:
                self.last, self.step_count = op, len(self.steps)
            pending |= readers[op]

    def fused(self) -> Value:
        epilogue, result = Epilogue(tuple(self.steps[: self.step_count])), self.last.results[0]
        target = library.target_of(dataclasses.replace(self.kernel, epilogue=epilogue))
        operands = [*self.product.operands, *self.operands[: len(epilogue.reads)]]
        return hlo.custom_call(target, operands, [(result.extent, result.dtype)])[0]


def fuse(main: Block) -> None:
    products = {
        op: kernel
        for op in live_ops(main)
        if op.name == "custom_call" and op.kernels
        if isinstance(kernel := library.kernel_of(op.kernels[0]), Gemm)
    }
    if not products:
        return
    readers: dict[Instruction, set[Instruction]] = defaultdict(set)
    for op in [*live_ops(main), Instruction("return", main.results)]:
        for x in (*op.operands, *(x for body in op.bodies for x in body.results)):
            readers[x.op].add(op if x in op.operands else Instruction("return"))
    for block, ops in live_blocks(main):
        position, chains = {op: i for i, op in enumerate(ops)}, dict[Instruction, _Chain]()
        taken: set[Instruction] = set()
        for op in (op for op in ops if op in products):
            chain = _Chain(op, products[op], position)
            chain.grow(readers, taken)
            if chain.last is not op:
                taken.update(x for x in chain.numbers if position[x] <= position[chain.last])
                chains[chain.last], chain.last.location = chain, op.location
        rebuild(block, chains, lambda op, of=chains: of[op].fused())  # type: ignore[misc]
