"""Contractions of two operands, in the one form that XLA takes without copying them."""

import math

from dynaxla.hlo import padding, shapes, static
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Value, emit

_HIGHEST = "#stablehlo<precision HIGHEST>"
FULL_PRECISION = f"precision_config = [{_HIGHEST}, {_HIGHEST}]"


def match_axes(a: Value, a_axis: int, b: Value, b_axis: int) -> tuple[Value, Value]:
    """Give two axes one packing, moving the smaller operand."""
    if math.prod(a.extent) < math.prod(b.extent):
        return padding.repack(a, a_axis, b.shape[b_axis]), b
    return a, padding.repack(b, b_axis, a.shape[a_axis])


def _minor_letter(x: Value, letters: str) -> str:
    """The axis that is contiguous in memory, looking through a transpose."""
    stored = x.op.detail if x.op.name == "transpose" else range(x.ndim)
    long = [axis for axis in range(x.ndim) if x.extent[axis] > 1]
    return letters[max(long, key=stored.__getitem__)] if long else ""


def _as_matrices(x: Value, letters: str, batch: list[str], summed: list[str]) -> tuple[Value, int]:
    """The buffer as [batch, rows, columns], and which axis is summed. The minor axis stays so."""
    free = [letter for letter in letters if letter not in batch + summed]
    groups = [summed, free] if _minor_letter(x, letters) in free else [free, summed]
    summed_axis = bool(batch) + (groups[1] is summed)
    groups = [batch, *groups] if batch else groups
    x = shapes.transpose(x.buffer, [letters.index(letter) for group in groups for letter in group])
    extents = iter(x.extent)
    return static.reshape(x, [math.prod(next(extents) for _ in g) for g in groups]), summed_axis


def einsum(equation: str, a: Value, b: Value, dtype: DType | None = None) -> Value:
    """A contraction such as ``"bik,bkj->bij"``, accumulated in `dtype`.

    Every letter must appear in exactly two of the three terms, or in all of them.
    """
    inputs, output = equation.split("->")
    left, right = inputs.split(",")
    shared = [letter for letter in left if letter in right]
    for letter in shared:
        a, b = match_axes(a, left.index(letter), b, right.index(letter))
    batch = [letter for letter in shared if letter in output]
    summed = [letter for letter in shared if letter not in output]
    a = padding.mask(a, map(left.index, summed), 0)
    b = padding.mask(b, map(right.index, summed), 0)
    dims = dict(zip(left + right, a.shape + b.shape, strict=True))
    (a, a_axis), (b, b_axis) = (
        _as_matrices(a, left, batch, summed),
        _as_matrices(b, right, batch, summed),
    )
    batch_axes = [0] if batch else []
    attributes = (
        "dot_dimension_numbers = #stablehlo.dot<"
        f"lhs_batching_dimensions = {batch_axes}, rhs_batching_dimensions = {batch_axes}, "
        f"lhs_contracting_dimensions = [{a_axis}], rhs_contracting_dimensions = [{b_axis}]>, "
        + FULL_PRECISION
    )
    kept = [n for axis, n in enumerate(a.extent) if axis != a_axis]
    kept += [n for axis, n in enumerate(b.extent) if axis not in (b_axis, *batch_axes)]
    product = emit("dot_general", [a, b], kept, dtype or a.dtype, attributes)
    letters = batch + [letter for letter in left + right if letter not in shared]
    product = static.reshape(product, [dims[letter] for letter in letters])
    return shapes.transpose(product, [letters.index(letter) for letter in output])
