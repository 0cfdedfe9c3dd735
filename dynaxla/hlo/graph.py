"""Values, instructions and blocks, and the builder that collects them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from dynaxla import pacing
from dynaxla.errors import Unsupported
from dynaxla.hlo import axes
from dynaxla.hlo.attributes import Attributes, cse_key
from dynaxla.hlo.dtypes import DType
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim, Shape, Size

LAYOUT_CONSTRAINT = "LayoutConstraint"
"""The target of a custom call that only instructs XLA's layout assignment."""


@dataclass(slots=True, eq=False)
class Instruction:
    """One StableHLO operation."""

    name: str
    operands: Sequence[Value] = ()
    attributes: Attributes = field(default_factory=dict)
    """Never changed in place, for ops share them."""
    regions: Sequence[Block] = ()
    results: Sequence[Value] = ()
    location: str = ""

    @property
    def callee(self) -> Function | None:
        return self.attributes.get("callee")

    @property
    def bodies(self) -> Sequence[Block]:
        """Its regions, or the body of the function that it calls."""
        callee = self.callee
        return [callee.body] if callee and isinstance(callee.body, Block) else self.regions

    @property
    def kernels(self) -> Sequence[str]:
        """The target of a custom call, or those within the foreign function that it calls."""
        if callee := self.callee:
            return callee.kernels
        target = self.attributes.get("call_target_name")
        return () if target in (None, LAYOUT_CONSTRAINT) else (target,)


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        function = OPERATORS[name]
        return function(other, self) if reflected else function(self, other)

    return method


OPERATORS: dict[str, Callable[..., Value]] = {}
"""What Python's operators do on a `Value`; `elementwise` fills this in."""


class Value:
    """A tensor in the program being built. `shape` is true; `extent` includes the padding.

    Operators broadcast, and accept numbers and sizes. ``==`` is identity: use `hlo.eq`.
    """

    __slots__ = ("dtype", "extent", "index", "op", "shape", "weak")

    def __init__(self, op: Instruction, index: int, shape: Sequence[Dim], dtype: DType) -> None:
        self.op = op
        self.index = index
        self.shape: Shape = tuple(shape)
        self.extent = tuple(map(axes.capacity, shape))
        self.dtype = dtype
        self.weak = False
        """Stands for a Python number that is only known at run time."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return sizes.numel(self.shape)

    @property
    def volume(self) -> int:
        """The number of elements in its buffer, padding included."""
        return math.prod(self.extent)

    @property
    def is_padded(self) -> bool:
        return any(isinstance(dim, Size) for dim in self.shape)

    def labelled(self, shape: Sequence[Dim]) -> Value:
        """The same buffer, read as having `shape`."""
        value = Value(self.op, self.index, shape, self.dtype)
        assert value.extent == self.extent, f"{shape} does not fit {self.extent}"
        return value

    @property
    def buffer(self) -> Value:
        """The whole buffer, padding and all, as a value of static shape."""
        return self.labelled(self.extent) if self.is_padded else self

    def __repr__(self) -> str:
        return f"Value({self.dtype}{list(self.shape)})"

    def _not_static(self) -> NoReturn:
        raise Unsupported("it needs an argument that is only known at run time")

    __bool__ = __float__ = __index__ = _not_static
    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")

    def __neg__(self) -> Value:
        return OPERATORS["neg"](self)

    def __invert__(self) -> Value:
        return OPERATORS["~"](self)


Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Value | Size | Number
Type: TypeAlias = tuple[Sequence[Dim], DType]


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Instruction] = field(default_factory=list)
    results: Sequence[Value] = ()
    emitted: dict[tuple[Any, ...], Instruction] = field(default_factory=dict)

    def add_argument(self, shape: Sequence[Dim], dtype: DType) -> Value:
        op = Instruction("argument")
        op.results = [Value(op, 0, shape, dtype)]
        self.arguments.append(op.results[0])
        return op.results[0]


@dataclass(frozen=True, eq=False)
class Function:
    """A private function of the module."""

    name: str
    body: Block | str
    """A foreign function comes as the text of its definition."""
    kernels: tuple[str, ...] = ()
    """The targets of a foreign function's custom calls."""


@dataclass(frozen=True)
class Check:
    """A condition that the program tests as it runs."""

    error: str
    """The name of the built-in exception to raise."""
    message: str
    location: str


class Builder:
    """One module under construction. Within ``with builder.active()`` every op goes to it."""

    def __init__(self, target: str = "portable") -> None:
        self.target = target
        """Selects among the forms of an `overridable` function."""
        self.main = self.block = Block()
        self.location = ""
        self.symbols: dict[str, Value] = {}
        """The true value of each symbol, as an int64 scalar."""
        self.function_numbers = itertools.count()
        self.checks: list[Check] = []
        self.conditions: list[Value] = []
        """What must hold, for each check that is outside all branches and loops."""
        self.failure: Value | None = None
        """An int32 scalar: zero, or one more than the index of the first check that failed."""

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)


_current: ContextVar[Builder] = ContextVar("builder")
builder = _current.get


def emit_many(
    name: str,
    operands: Sequence[Value],
    types: Sequence[Type],
    attributes: Attributes | None = None,
    regions: Sequence[Block] = (),
) -> list[Value]:
    """Append an instruction, or reuse an equal one (CSE).

    A bare `name` is in the stablehlo dialect.
    """
    pacing.give_way()
    current = builder()
    op = Instruction(name, operands, attributes or {}, regions, (), current.location)
    op.results = results = [Value(op, i, shape, dtype) for i, (shape, dtype) in enumerate(types)]
    if not regions and name != "optimization_barrier":
        inputs = tuple((operand.op, operand.index) for operand in operands)
        key = name, inputs, cse_key(op.attributes), tuple((r.extent, r.dtype) for r in results)
        earlier = current.block.emitted.setdefault(key, op)
        if earlier is not op:
            return [Value(earlier, r.index, r.shape, r.dtype) for r in results]
    current.block.ops.append(op)
    return results


def emit(
    name: str,
    operands: Sequence[Value],
    shape: Sequence[Dim],
    dtype: DType,
    attributes: Attributes | None = None,
    regions: Sequence[Block] = (),
) -> Value:
    return emit_many(name, operands, [(shape, dtype)], attributes, regions)[0]


def region(types: Sequence[Type], body: Callable[..., Value | Sequence[Value]]) -> Block:
    """Trace `body` on arguments of the given types."""
    current = builder()
    outer, block = current.block, Block()
    current.block = block
    try:
        results = body(*(block.add_argument(*type_) for type_ in types))
    finally:
        current.block = outer
    block.results = [results] if isinstance(results, Value) else list(results)
    return block


def live_ops(block: Block) -> dict[Instruction, None]:
    """An ordered set of the ops that its results need, those of regions and callees included."""
    live: dict[Instruction, None] = {}
    pending = [value.op for value in block.results]
    while pending:
        pacing.give_way()
        op = pending.pop()
        if op not in live:
            live[op] = None
            pending.extend(value.op for value in op.operands)
            pending.extend(value.op for body in op.bodies for value in body.results)
    return live
