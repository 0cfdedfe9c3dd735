"""Batches of matrices: the last two axes are rows and columns.

A factorization sees the whole buffer, so `filled` first makes the padding harmless, and
`with_sizes` gives the result its true sizes again.
"""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value, axes, padding
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim


def require_lapack_dtype(first: Value, *others: Value) -> None:
    wide = first.dtype in (hlo.f32, hlo.f64, hlo.c64, hlo.c128)
    require(wide and all(x.dtype is first.dtype for x in others), "it needs one wide float type")


def transposed(x: Value) -> Value:
    return hlo.move_axis(x, -1, -2)


def adjoint(x: Value) -> Value:
    return hlo.conjugate(transposed(x))


def diagonal_offsets(shape: Sequence[Dim]) -> Value:
    """Zero on the diagonal, and positive above it."""
    return hlo.iota(shape, -1, hlo.i32) - hlo.iota(shape, -2, hlo.i32)


def eye(shape: Sequence[Dim], dtype: hlo.DType) -> Value:
    return hlo.convert(hlo.eq(diagonal_offsets(shape), 0), dtype)


def lower_triangle(x: Value) -> Value:
    return hlo.where(diagonal_offsets(x.shape) <= 0, x, 0)


def upper_triangle(x: Value) -> Value:
    return hlo.where(diagonal_offsets(x.shape) >= 0, x, 0)


def leading(x: Value, rows: Dim, columns: Dim) -> Value:
    return hlo.narrow(hlo.narrow(x, x.ndim - 2, 0, rows), x.ndim - 1, 0, columns)


def diagonal(x: Value) -> Value:
    length = sizes.minimum(*x.shape[-2:])
    positions = hlo.iota([length], 0)
    return hlo.move_axis(hlo.take(x, [positions, positions], [x.ndim - 2, x.ndim - 1]), 0, -1)


def first_position(hits: Value) -> Value:
    """LAPACK's `info`: the position of the first hit along the last axis, from 1, or else 0."""
    none = hlo.i32.highest
    first = hlo.reduce_min(hlo.where(hits, hlo.iota(hits.shape, -1, hlo.i32) + 1, none), [-1])
    return hlo.where(hlo.eq(first, none), 0, first)


def product(a: Value, b: Value) -> Value:
    """Of two batches of one shape."""
    batch = "".join(chr(ord("A") + axis) for axis in range(a.ndim - 2))
    return hlo.einsum(f"{batch}ik,{batch}kj->{batch}ij", a, b)


def shaped_as(x: Value, batch: Sequence[Dim], rows: Dim, columns: Dim) -> Value:
    """Broadcast to `batch`, with all padding of the rows and the columns at their ends."""
    return hlo.conform(x, [*batch, axes.as_prefix(rows), axes.as_prefix(columns)])


def filled(x: Value, identity: bool = False) -> Value:
    """The buffer, with zeros in the padding, or with the identity matrix there."""
    x = hlo.compact(x, [x.ndim - 2, x.ndim - 1])
    inside = padding.valid(x.shape, range(x.ndim))
    if inside is None:
        return x
    return hlo.where(inside.buffer, x.buffer, eye(x.extent, x.dtype) if identity else 0)


def with_sizes(buffer: Value, batch: Sequence[Dim], *lengths: Dim) -> Value:
    x = buffer.labelled([*batch, *buffer.extent[len(batch) :]])
    for axis, length in enumerate(lengths, len(batch)):
        x = padding.fit(x, axis, axes.as_prefix(length))
    return x
