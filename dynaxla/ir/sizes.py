"""Symbolic sizes: integer polynomials over symbols with known ranges.

A `Size` computes like an int. Any question that its range cannot settle (``int(n)``,
``range(n)``, ``n < 7``, ``n == m``) raises `NeedsExact`, and the lowering is tried again with
those symbols fixed. Code that never thought of padding thus costs a compilation, never a
wrong answer. `same` is the comparison that cannot raise.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dynaxla.errors import NeedsExact
from dynaxla.ir.size_functions import FUNCTIONS

Bounds: TypeAlias = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str
    lower: float = field(default=-math.inf, compare=False)
    upper: float = field(default=math.inf, compare=False)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """One of `FUNCTIONS`, applied to sizes and numbers.

    Only floordiv, mod, max and min have bounds; the others keep their symbols exact.
    """

    function: str
    args: tuple[Dim | float, ...]

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.args))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


Monomial: TypeAlias = tuple[Symbol | Call, ...]


class Size:
    """A polynomial with at least one symbol; without any it is a plain int.

    `factors` is set on an axis made by merging padded axes: see `hlo.axes`.
    """

    __slots__ = ("_bounds", "_text", "factors", "terms")

    def __init__(self, terms: Mapping[Monomial, int], factors: tuple[Dim, ...] = ()) -> None:
        self.terms = terms
        self.factors = factors
        self._text = ""
        self._bounds: Bounds | None = None

    def __repr__(self) -> str:
        if not self._text:
            parts = sorted(self.terms.items(), key=lambda term: (not term[0], repr(term[0])))
            text = " + ".join(
                "*".join(map(repr, atoms if scale == 1 and atoms else (scale, *atoms)))
                for atoms, scale in parts
            )
            self._text = text.replace("+ -", "- ")
        return self._text

    def __hash__(self) -> int:
        return hash(repr(self))

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return self._as_number(operator.add, other)
        terms = dict(self.terms)
        for atoms, scale in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + scale
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return self._as_number(operator.mul, other)
        terms: dict[Monomial, int] = {}
        for left, left_scale in self.terms.items():
            for right, right_scale in _terms(other).items():
                atoms = tuple(sorted(left + right, key=repr))
                terms[atoms] = terms.get(atoms, 0) + left_scale * right_scale
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def _as_number(self, combine: Callable[[Any, Any], Any], other: object) -> Any:
        return combine(int(self), other) if isinstance(other, float | complex) else NotImplemented

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return apply("floordiv", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return apply("mod", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return apply("mod", other, self)

    def __truediv__(self, other: Any) -> Any:
        return self._as_number(operator.truediv, 1.0 * other if isinstance(other, int) else other)

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __pow__(self, other: float) -> float:
        return int(self) ** other

    def __index__(self) -> int:
        raise NeedsExact(symbols_of(self))

    def _difference(self, other: Dim | float) -> Bounds:
        if isinstance(other, float):
            low, high = bounds(self)
            return low - other, high - other
        return bounds(self - other)

    def _settle(self, other: Dim | float, holds: bool, fails: bool) -> bool:
        if holds or fails:
            return holds
        raise NeedsExact(symbols_of(self, other))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | float | Size):
            return False
        low, high = self._difference(other)
        return self._settle(other, low == high == 0, low > 0 or high < 0)

    def __lt__(self, other: Dim | float) -> bool:
        low, high = self._difference(other)
        return self._settle(other, high < 0, low >= 0)

    def __gt__(self, other: Dim | float) -> bool:
        low, high = self._difference(other)
        return self._settle(other, low > 0, high <= 0)

    def __le__(self, other: Dim | float) -> bool:
        return not self > other

    def __ge__(self, other: Dim | float) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _polynomial(terms: Mapping[Monomial, int]) -> Dim:
    kept = {atoms: scale for atoms, scale in terms.items() if scale}
    return Size(kept) if any(kept) else kept.get((), 0)


def symbol(name: str, lower: float = -math.inf, upper: float = math.inf) -> Size:
    return Size({(Symbol(name, lower, upper),): 1})


def same(a: object, b: object) -> bool:
    """Whether two sizes are the same expression. Others may still be equal at run time."""
    if isinstance(a, Size) or isinstance(b, Size):
        return isinstance(a, Size) and isinstance(b, Size) and repr(a) == repr(b)
    return a == b


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def numel(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def split_constant(size: Size) -> tuple[Size, int]:
    """Factor out the largest positive integer: ``8*s + 4`` gives ``(2*s + 1, 4)``."""
    constant = math.gcd(*size.terms.values())
    return Size({atoms: scale // constant for atoms, scale in size.terms.items()}), constant


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if same(dividend, divisor):
        return 1
    if len(_terms(divisor)) != 1 or same(divisor, 0):
        return None
    [(divisor_atoms, divisor_scale)] = _terms(divisor).items()
    terms = {}
    for atoms, scale in _terms(dividend).items():
        rest = list(atoms)
        for atom in divisor_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if scale % divisor_scale:
            return None
        terms[tuple(rest)] = scale // divisor_scale
    return _polynomial(terms)


def apply(function: str, *args: Any) -> Any:
    """Apply one of `FUNCTIONS`, simplifying where the ranges allow it."""
    if not any(isinstance(arg, Size) for arg in args):
        return FUNCTIONS[function].evaluate(*args)
    if function in ("floordiv", "mod") and (quotient := _exact_quotient(*args)) is not None:
        return quotient if function == "floordiv" else 0
    if function in ("max", "min"):
        low, high = bounds(args[0] - args[1])
        if low >= 0 or high <= 0:
            return args[0] if (low >= 0) == (function == "max") else args[1]
        args = tuple(sorted(args, key=repr))
    return Size({(Call(function, args),): 1})


def maximum(a: Dim, b: Dim) -> Dim:
    return apply("max", a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return apply("min", a, b)


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _atom_bounds(atom: Symbol | Call) -> Bounds:
    if isinstance(atom, Symbol):
        return atom.lower, atom.upper
    if atom.function in ("floordiv", "mod", "max", "min"):
        (low, high), (other_low, other_high) = map(bounds, atom.args)
        if atom.function in ("max", "min"):
            pick = FUNCTIONS[atom.function].evaluate
            return pick(low, other_low), pick(high, other_high)
        if other_low >= 0 and atom.function == "mod":
            return 0, other_high - 1
        if other_low >= 0:
            divisors = max(other_low, 1), max(other_high, 1)
            corners = [x if math.isinf(x) else x // y for x in (low, high) for y in divisors]
            return min(corners), max(corners)
    return -math.inf, math.inf


def bounds(dim: Dim | float) -> Bounds:
    """A range that holds every value of `dim`; not always the tightest."""
    if not isinstance(dim, Size):
        return dim, dim
    if dim._bounds is None:
        low = high = 0.0
        for atoms, scale in dim.terms.items():
            term: Bounds = (scale, scale)
            for atom in atoms:
                term = _times(term, _atom_bounds(atom))
            low, high = low + term[0], high + term[1]
        dim._bounds = low, high
    return dim._bounds


def symbols_of(*dims: object) -> set[str]:
    names = set()
    for dim in dims:
        if isinstance(dim, Size):
            for atoms in dim.terms:
                for atom in atoms:
                    names |= {atom.name} if isinstance(atom, Symbol) else symbols_of(*atom.args)
    return names


def calls_in(*dims: object) -> Iterator[Call]:
    """At any depth."""
    for dim in dims:
        for atoms in dim.terms if isinstance(dim, Size) else ():
            for call in (atom for atom in atoms if isinstance(atom, Call)):
                yield call
                yield from calls_in(*call.args)


def substitute(dim: Any, values: Mapping[str, Any], call: Callable[..., Any] = apply) -> Any:
    """Replace every symbol of `dim`. With ints for all of them, the result is an int."""
    if not isinstance(dim, Size):
        return dim
    total: Any = 0
    for atoms, scale in dim.terms.items():
        term: Any = scale
        for atom in atoms:
            if isinstance(atom, Symbol):
                term = term * values[atom.name]
            else:
                term = term * call(atom.function, *(substitute(a, values, call) for a in atom.args))
        total = total + term
    return total


def amount(cost: Dim, values: Mapping[str, int]) -> float:
    """The value of an estimate, also at sizes where guards fail and a divisor may be zero."""
    try:
        return substitute(cost, values)
    except (ArithmeticError, ValueError):
        ranges = {name: symbol(name, value, value) for name, value in values.items()}
        highest = bounds(substitute(cost, ranges))[1]
        return highest if math.isfinite(highest) else 0
