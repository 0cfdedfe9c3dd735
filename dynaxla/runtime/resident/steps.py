"""A step is one node of a Plan, whose operands and results are windows of buffers."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, TensorType, Var
from dynaxla.lowering import bool_bytes
from dynaxla.lowering.emitter import Emitter
from dynaxla.lowering.promotion import HLO_TYPES, NUMBER_TYPES, cast
from dynaxla.runtime.resident import access, agreement
from dynaxla.runtime.resident.windows import Window

SMALLEST_SYMBOL = 2
"""As in Dynamo's graphs, sizes of zero and one are never symbols."""


class Access(NamedTuple):
    """A tensor that a step reads or writes."""

    var: Var
    dtype: torch.dtype
    window: Window | None
    """None if it has no elements, or is read while blank."""
    number_count: int = 0
    """How many the window takes."""
    is_conj: bool = False
    is_neg: bool = False

    def with_signs(self, x: Value) -> Value:
        x = hlo.conjugate(x) if self.is_conj else x
        return -x if self.is_neg else x


@dataclass(frozen=True, eq=False)
class Step:
    """Its ints are the symbols' values, each window's numbers, and those among `numbers`."""

    node: Node | None
    """Without one, it writes what it reads."""
    capacities: tuple[int, ...]
    """Of the symbols s0, s1 and so on."""
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    numbers: tuple[Var, ...] = ()

    @property
    def name(self) -> str:
        return self.node.op.name if self.node else "relayout"

    @functools.cached_property
    def facts(self) -> list[str]:
        """What the processes of a mesh compare."""
        accesses = (*self.reads, *self.writes)
        types = [agreement.type_text(each.dtype, each.var.tensor.shape) for each in accesses]
        return [*types, agreement.node_text(self.node) if self.node else self.name]


def symbol(number: int) -> sizes.Size:
    return sizes.symbol(f"s{number}", SMALLEST_SYMBOL)


def tensor_var(dtype: torch.dtype, shape: Sequence[sizes.Dim], device: str) -> Var:
    return Var(0, TensorType(dtype, tuple(shape), device, tuple(range(len(shape)))))


def emit(
    step: Step,
    slots: Sequence[int],
    buffers: dict[int, Value],
    ints: Iterator[Value],
    floats: Iterator[Value],
) -> None:
    """Apply it to the `buffers` of its `slots`, those of its reads and then its writes."""
    builder, symbols = hlo.builder(), dict[str, sizes.Dim]()
    builder.location = step.name
    for number, capacity in enumerate(step.capacities):
        name = f"s{len(builder.symbols)}"
        builder.symbols[name] = next(ints)
        symbols[f"s{number}"] = sizes.symbol(name, SMALLEST_SYMBOL, capacity)
    emitter = Emitter(symbols)
    accesses = [*step.reads, *step.writes]
    pairs = zip(accesses, slots, strict=True)
    places = [(a, slot, [next(ints) for _ in range(a.number_count)]) for a, slot in pairs]
    for read, slot, numbers in places[: len(step.reads)]:
        shape = emitter.shape(read.var.tensor.shape)
        if read.window is None:
            emitter.values[read.var] = hlo.full(shape, 0, HLO_TYPES[read.dtype])
        else:
            x = access.read(buffers[slot], read.window, shape, numbers)
            emitter.values[read.var] = read.with_signs(bool_bytes.normalized(x))
    for var in step.numbers:
        given, dtype = next(floats if var.type is float else ints), NUMBER_TYPES[var.type]
        emitter.values[var] = weak = hlo.convert(given, HLO_TYPES[dtype]).labelled(())
        weak.weak = True
    if step.node:
        emitter.emit(step.node)
    for write, slot, numbers in places[len(step.reads) :]:
        if write.window:
            x = hlo.align(emitter.values[write.var], emitter.shape(write.var.tensor.shape))
            x = write.with_signs(cast(x, HLO_TYPES[write.dtype]))
            buffers[slot] = access.write(buffers.get(slot), write.window, x, numbers)
