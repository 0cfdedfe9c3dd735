"""Contractions of two operands."""

from collections.abc import Sequence
from typing import NamedTuple

from dynaxla.hlo import padding, shapes
from dynaxla.hlo.attributes import DotDimensions, Enum
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Value, emit
from dynaxla.hlo.overrides import overridable


class Equation(NamedTuple):
    """A letter for each axis. Each is in exactly two of the three terms, or in all of them."""

    left: str
    right: str
    output: str

    @staticmethod
    def parse(text: str) -> "Equation":
        return Equation(*text.replace("->", ",").split(","))

    @property
    def batch(self) -> list[str]:
        return [letter for letter in self.left if letter in self.right and letter in self.output]

    @property
    def summed(self) -> list[str]:
        return [letter for letter in self.left if letter not in self.output]

    @property
    def product(self) -> list[str]:
        """The axes of the result, in the order that `dot_general` gives them."""
        free = [c for c in self.left + self.right if (c in self.left) != (c in self.right)]
        return self.batch + free


def precision_config(exact: bool) -> list[Enum]:
    """Unless it is `exact`, a device may round float32 operands, as to TF32."""
    return [Enum("precision", "HIGHEST" if exact else "DEFAULT")] * 2


def match_axes(a: Value, a_axis: int, b: Value, b_axis: int) -> tuple[Value, Value]:
    """Give two axes one packing, moving the smaller operand."""
    if a.volume < b.volume:
        return padding.repack(a, a_axis, b.shape[b_axis]), b
    return a, padding.repack(b, b_axis, a.shape[a_axis])


def dot_general(equation: Equation, a: Value, b: Value, dtype: DType, exact: bool) -> Value:
    """The op itself, whose padding must already be zero. Its axes are ``equation.product``."""
    left, right, _ = equation
    numbers = DotDimensions(
        lhs_batching_dimensions=tuple(map(left.index, equation.batch)),
        rhs_batching_dimensions=tuple(map(right.index, equation.batch)),
        lhs_contracting_dimensions=tuple(map(left.index, equation.summed)),
        rhs_contracting_dimensions=tuple(map(right.index, equation.summed)),
    )
    dims = dict(zip(left + right, a.shape + b.shape, strict=True))
    attributes = {"dot_dimension_numbers": numbers, "precision_config": precision_config(exact)}
    return emit("dot_general", [a, b], [dims[c] for c in equation.product], dtype, attributes)


def arranged(x: Value, letters: Sequence[str], wanted: Sequence[str]) -> Value:
    return shapes.transpose(x, [letters.index(letter) for letter in wanted])


@overridable
def dot(equation: Equation, a: Value, b: Value, dtype: DType, exact: bool) -> Value:
    """`dot_general`, with the axes of the equation's output."""
    return arranged(dot_general(equation, a, b, dtype, exact), equation.product, equation.output)


def einsum(text: str, a: Value, b: Value, dtype: DType | None = None, exact: bool = True) -> Value:
    """A contraction such as ``"bik,bkj->bij"``, accumulated in `dtype`."""
    left, right, _ = equation = Equation.parse(text)
    for letter in equation.batch + equation.summed:
        a, b = match_axes(a, left.index(letter), b, right.index(letter))
    a = padding.mask(a, map(left.index, equation.summed), 0)
    b = padding.mask(b, map(right.index, equation.summed), 0)
    return dot(equation, a, b, dtype or a.dtype, exact)
