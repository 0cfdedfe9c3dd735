"""A thin layer over llvmlite's builder, so that a kernel reads like the loops that it is.

``with code.loop(...)`` is a loop in the machine code. A Python ``for`` is unrolled.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any
"""A value of llvmlite's: mostly a vector."""

i1, i8, i16, i32, i64 = map(ir.IntType, (1, 8, 16, 32, 64))
f16, f32, f64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
address, void = ir.PointerType(), ir.VoidType()
CACHE_LINE = 64
_BYTES = {i8: 1, i16: 2, f16: 2, i32: 4, f32: 4}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal parts of `total`: at most `most`, then rounded up to a `multiple`."""
    return ceil_div(total, ceil_div(total, max(most, 1)) * multiple) * multiple


def _arithmetic(name: str) -> Callable[[Int, Int | int], Int]:
    return lambda a, b: Int(a.code, getattr(a.code, name)(a.value, _integer(b)))


def _comparison(operator: str) -> Callable[[Int, Int | int], Value]:
    return lambda a, b: a.code.icmp_signed(operator, a.value, _integer(b))


@dataclass(eq=False)
class Int:
    """An int64 that is known only at run time. Division is for those that are not negative."""

    code: Code
    value: Value

    __add__, __sub__, __mul__ = map(_arithmetic, ("add", "sub", "mul"))
    __floordiv__, __mod__ = map(_arithmetic, ("udiv", "urem"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")


def _integer(number: Int | int) -> Value:
    return number.value if isinstance(number, Int) else i64(number)


@dataclass(eq=False)
class Pointer:
    """Adding to it counts elements. It need not be aligned."""

    code: Code
    value: Value
    element: ir.Type = i8

    def __add__(self, count: Int | int) -> Pointer:
        moved = self.code.gep(self.value, [_integer(count)], source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def to(self, element: ir.Type) -> Pointer:
        return Pointer(self.code, self.value, element)

    def load(self, lanes: int | None = None) -> Value:
        """A vector, or without `lanes` one element."""
        type_ = self.element if lanes is None else ir.VectorType(self.element, lanes)
        return self.code.load(self.value, typ=type_, align=1)

    def store(self, value: Value) -> None:
        self.code.store(value, self.value, align=1)

    def store_all(self, vectors: Iterable[Value]) -> None:
        """One after another."""
        for position, vector in enumerate(vectors):
            (self + position * vector.type.count).store(vector)

    def add_all(self, vectors: Iterable[Value]) -> None:
        for position, vector in enumerate(vectors):
            at = self + position * vector.type.count
            at.store(self.code.plus(at.load(vector.type.count), vector))

    def clear(self, size: Int | int) -> None:
        """`size` is in bytes."""
        self.code.external("llvm.memset.p0.i64", void, self.value, i8(0), _integer(size), i1(0))

    def prefetch(self, size: int = 1) -> None:
        """So many elements, into the second-level cache. They need not be readable."""
        step = CACHE_LINE // _BYTES[self.element]
        for at in (self + i for i in range(0, size, step)):
            self.code.external("llvm.prefetch.p0", void, at.value, i32(0), i32(2), i32(1))


class Variable:
    """What a loop or a branch may change. LLVM keeps it in a register."""

    def __init__(self, code: Code, value: Value) -> None:
        self.slot = code.on_stack(value.type)
        self.value = value

    @property
    def value(self) -> Value:
        return self.slot.load()

    @value.setter
    def value(self, value: Value) -> None:
        self.slot.store(value)


class Code(ir.IRBuilder):
    """Writes one function, whose arguments are all pointers or integers."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, *arguments: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.block))
        self.arguments: list[Any] = [
            Int(self, x) if x.type == i64 else Pointer(self, x) for x in function.args
        ]

    def on_stack(self, element: ir.Type, count: int = 1) -> Pointer:
        slot = self._entry.alloca(element, count)
        slot.align = CACHE_LINE if count > 1 else None
        slot.type = address  # llvmlite would give it a typed pointer.
        return Pointer(self, slot, element)

    def zeros_on_stack(self, count: int) -> Pointer:
        """Of float32. If LLVM knew what they hold, it would branch around each load of them."""
        slot = self.on_stack(f32, count)
        slot.clear(4 * count)
        hidden = self.asm(ir.FunctionType(address, [address]), "", "=r,0", [slot.value], True)
        return Pointer(self, hidden, f32)

    def external(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call one of LLVM's intrinsics, or the C library."""
        signature = ir.FunctionType(result, [x.type for x in arguments])
        known = self.module.globals.get(name)
        return self.call(known or ir.Function(self.module, signature, name), arguments)

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        counter = Variable(self, _integer(start))
        with self.while_(lambda: Int(self, counter.value) < stop):
            index = Int(self, counter.value)
            yield index
            counter.value = (index + step).value

    def choose(self, condition: Value, a: Int | int, b: Int | int) -> Int:
        return Int(self, self.select(condition, _integer(a), _integer(b)))

    def minimum(self, a: Int, b: Int | int) -> Int:
        return self.choose(a < b, a, b)

    def maximum(self, a: Int, b: Int | int) -> Int:
        return self.choose(a > b, a, b)

    def shuffle(self, a: Value, b: Value, lanes: Iterable[int]) -> Value:
        """The lanes of `b` are numbered on from those of `a`."""
        picks = list(lanes)
        return self.shuffle_vector(a, b, ir.VectorType(i32, len(picks))(picks))

    def part(self, vector: Value, start: int, count: int) -> Value:
        return self.shuffle(vector, vector, range(start, start + count))

    def splat(self, scalar: Value, lanes: int) -> Value:
        one = self.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, i32(0))
        return self.shuffle(one, one, [0] * lanes)

    def lanes_from(self, first: Int, lanes: int) -> Value:
        """A mask that is false in the lanes before `first`."""
        numbers = ir.VectorType(i32, lanes)(list(range(lanes)))
        return self.icmp_signed(">=", numbers, self.splat(self.trunc(first.value, i32), lanes))

    def plus(self, a: Value, b: Value) -> Value:
        return self.fadd(a, b) if a.type.element == f32 else self.add(a, b)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        name = f"llvm.fma.v{a.type.count}{a.type.element.intrinsic_name}"
        return self.external(name, a.type, a, b, c)


def like(vector: Value, element: ir.Type) -> ir.VectorType:
    """The type with as many lanes of another element. Calling it makes a constant."""
    return ir.VectorType(element, vector.type.count)


def zeros(element: ir.Type, lanes: int) -> Value:
    return ir.VectorType(element, lanes)(None)
