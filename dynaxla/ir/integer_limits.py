"""The range in which a segment's symbolic ints must lie for XLA to give eager's result."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from dynaxla.ir.plan import Node, Segment, TensorType, Var, with_bodies
from dynaxla.ir.sizes import Size, Symbol

INT64 = torch.iinfo(torch.int64)


class Limit(NamedTuple):
    number: Size | Var
    lowest: int
    highest: int


def expressions(segment: Segment) -> list[Size]:
    """The size expressions that the segment may compute in int64."""
    found: list[Any] = []
    for node in with_bodies(segment.nodes):
        found += node.arguments()
        types = [v.type for v in (*node.reads(), *node.results) if isinstance(v.type, TensorType)]
        found += [length for type_ in types for length in type_.shape]
    return list({repr(size): size for size in found if isinstance(size, Size)}.values())


def _magnitude(number: Any, largest: Mapping[str, int]) -> float:
    """A bound on its absolute value; infinite if a step on the way may not fit in int64."""
    if not isinstance(number, Size):
        return abs(number)
    total: float = 0
    for atoms, scale in number.terms.items():
        term = abs(scale)
        for atom in atoms:
            if isinstance(atom, Symbol):
                factor: float = largest[atom.name]
            else:
                factor = max(_magnitude(arg, largest) for arg in atom.args)
            if factor > INT64.max:
                return math.inf
            term *= int(factor)
        total += term
    return total


def fit_int64(sizes: Iterable[Size], largest: Mapping[str, int]) -> bool:
    """Whether all `sizes` fit, as long as no symbol's magnitude is above its `largest`."""
    return all(_magnitude(size, largest) <= INT64.max for size in sizes)


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    if dtype is torch.bool or dtype.is_complex:
        return INT64.min, INT64.max
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return max(int(info.min), INT64.min), min(int(info.max), INT64.max)


def _scalar_limits(node: Node, inputs: set[Var]) -> Iterator[Limit]:
    dtypes = [var.type.dtype for var in node.results if isinstance(var.type, TensorType)]
    # The end of a range is not among its values.
    if not dtypes or node.op.packet == "aten.arange":
        return
    bound = node.op.bind(node.args, node.kwargs)
    for parameter in node.op.parameters:
        number = bound[parameter.name]
        changes = isinstance(number, Size) or (isinstance(number, Var) and number in inputs)
        if changes and parameter.is_range_checked:
            lowest, highest = _range_of(dtypes[0])
            if parameter.name == "exponent" and not dtypes[0].is_floating_point:
                lowest = 0
            if (lowest, highest) != (INT64.min, INT64.max):
                yield Limit(number, lowest, highest)


def limits(segment: Segment) -> list[Limit]:
    """What must hold besides `fit_int64`."""
    inputs = [var for var in segment.inputs if var.type is int]
    found = [Limit(var, INT64.min, INT64.max) for var in inputs]
    for node in with_bodies(segment.nodes):
        found += _scalar_limits(node, set(inputs))
    return list({repr(limit): limit for limit in found}.values())
