"""Cholesky and LU, and what follows from them: solves, inverses and determinants."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.compat.lapack import factors_transpose
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import layout, sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import factorizations, matrices
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.matrices import adjoint, filled, shaped_as, transposed, with_sizes
from dynaxla.lowering.table import Op, rule

Pair = tuple[Value, Value]


def _check_info(info: Value, name: str) -> None:
    hlo.check(hlo.eq(info, 0), f"{name}: the matrix is singular, or not positive definite")


@rule(aten._linalg_check_errors.default)
def check_errors(op: Op, info: Value, name: str, *, is_matrix: bool) -> None:
    _check_info(info, name)


def _solve_triangular(
    a: Value, b: Value, batch: Sequence[Dim], lower: bool, unit: bool = False
) -> Value:
    matrices.require_lapack_dtype(a, b)
    n, columns = a.shape[-1], b.shape[-1]
    a, b = shaped_as(a, batch, n, n), shaped_as(b, batch, n, columns)
    if 0 in b.extent:
        return b
    x = factorizations.triangular_solve(filled(a, identity=True), filled(b), lower, unit)
    return with_sizes(x, batch, n, columns)


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    op: Op, a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Value:
    batch = op.shape[:-2]
    if left:
        return _solve_triangular(a, b, batch, not upper, unitriangular)
    return transposed(_solve_triangular(transposed(a), transposed(b), batch, upper, unitriangular))


@rule(aten.triangular_solve.default)
def legacy_solve_triangular(
    op: Op, b: Value, a: Value, upper: bool, transpose: bool, unit: bool
) -> Pair:
    batch = op.shape[:-2]
    x = _solve_triangular(transposed(a) if transpose else a, b, batch, upper == transpose, unit)
    return x, shaped_as(a, batch, *a.shape[-2:])


@rule(aten.linalg_cholesky_ex.default)
def cholesky(op: Op, a: Value, *, upper: bool, check_errors: bool) -> Pair:
    matrices.require_lapack_dtype(a)
    *batch, _, n = a.shape
    if 0 in a.extent:
        return a, hlo.full(batch, 0, hlo.i32)
    a = shaped_as(adjoint(a) if upper else a, batch, n, n)
    buffer, info = factorizations.cholesky(filled(a, identity=True))
    factor = matrices.lower_triangle(with_sizes(buffer, batch, n, n))
    # An infinite entry can make the factorization fail within the padding. Ignore that.
    info = hlo.where(info.labelled(batch) > n, 0, info.labelled(batch))
    if check_errors:
        _check_info(info, "linalg.cholesky_ex")
    return adjoint(factor) if upper else factor, info


@rule(aten.cholesky.default)
def legacy_cholesky(op: Op, a: Value, upper: bool) -> Value:
    return cholesky(op, a, upper=upper, check_errors=True)[0]


@rule(aten.cholesky_solve.default)
def cholesky_solve(op: Op, b: Value, factor: Value, upper: bool) -> Value:
    factor, batch = adjoint(factor) if upper else factor, op.shape[:-2]
    halfway = _solve_triangular(factor, b, batch, lower=True)
    return _solve_triangular(adjoint(factor), halfway, batch, lower=False)


@rule(aten.cholesky_inverse.default)
def cholesky_inverse(op: Op, factor: Value, upper: bool) -> Value:
    hlo.check(hlo.ne(matrices.diagonal(factor), 0), "cholesky_inverse: the matrix is singular")
    inverse = cholesky_solve(op, matrices.eye(factor.shape, factor.dtype), factor, upper)
    # Eager's result is Hermitian to the last bit.
    return hlo.where(matrices.diagonal_offsets(inverse.shape) > 0, adjoint(inverse), inverse)


def _lu(a: Value) -> Pair:
    matrices.require_lapack_dtype(a)
    *batch, m, n = a.shape
    if 0 in a.extent:
        return a, hlo.full([*batch, sizes.minimum(m, n)], 1, hlo.i32)
    factors, pivots = factorizations.lu(filled(a))
    return with_sizes(factors, batch, m, n), with_sizes(pivots, batch, sizes.minimum(m, n))


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(op: Op, a: Value, *, pivot: bool = True, check_errors: bool) -> list[Value]:
    require(pivot, "it does not pivot")
    factors, pivots = _lu(a)
    info = matrices.first_position(hlo.eq(matrices.diagonal(factors), 0))
    if check_errors:
        _check_info(info, "linalg.lu_factor_ex")
    return [factors, pivots, info]


def _permutation(pivots: Value, rows: Dim) -> Value:
    """For each row of ``L @ U``, the row of the matrix that it is."""
    axis, steps = pivots.ndim - 1, pivots.shape[-1]
    positions = hlo.iota([*pivots.shape[:-1], rows], -1, hlo.i32)
    if 0 in pivots.extent:
        return positions
    pivots, positions = (hlo.compact(x, [axis]) for x in (pivots, positions))

    def swap(k: Value, order: Value) -> list[Value]:
        other = hlo.narrow(pivots.buffer, axis, k, 1) - 1
        is_here, is_there = hlo.eq(positions.buffer, k), hlo.eq(positions.buffer, other)
        there = hlo.reduce_max(hlo.where(is_there, order, 0), [axis], keepdim=True)
        order = hlo.where(is_there, hlo.narrow(order, axis, k, 1), order)
        return [k + 1, hlo.where(is_here, there, order)]

    start = [hlo.constant(0, hlo.i32), positions.buffer]
    return hlo.loop(start, lambda k, _: k < steps, swap)[1].labelled(positions.shape)


def _check_pivots(pivots: Value, rows: Dim) -> None:
    require(pivots.dtype is hlo.i32, "the pivots are not int32")
    hlo.check((pivots >= 1) & (pivots <= rows), "pivots must be between 1 and LU.size(-2)")


def _unpack(op: Op, factors: Value, pivots: Value) -> list[Value]:
    *batch, m, n = factors.shape
    order = hlo.unsqueeze(_permutation(pivots, m), -2)
    lower = matrices.leading(factors, m, sizes.minimum(m, n))
    below = matrices.diagonal_offsets(lower.shape) < 0
    return [
        hlo.eq(hlo.iota([*batch, m, m], -2, hlo.i32), order),
        hlo.where(below, lower, matrices.eye(lower.shape, lower.dtype)),
        matrices.upper_triangle(matrices.leading(factors, sizes.minimum(m, n), n)),
    ]


@rule(aten.linalg_lu.default)
def lu(op: Op, a: Value, *, pivot: bool) -> list[Value]:
    require(pivot, "it does not pivot")
    return _unpack(op, *_lu(a))


@rule(aten.lu_unpack.default)
def lu_unpack(
    op: Op, factors: Value, pivots: Value, with_factors: bool, with_pivots: bool
) -> list[Value]:
    expected = [*factors.shape[:-2], sizes.minimum(*factors.shape[-2:])]
    if with_pivots:
        require(pivots.ndim == len(expected), "the pivots have another rank")
        for given, length in zip(pivots.shape, expected, strict=True):
            require(sizes.symbols_of(given, length) or given == length, "the pivots do not fit")
        _check_pivots(pivots, factors.shape[-2])
    else:
        pivots = hlo.full([*expected[:-1], 0], 1, hlo.i32)
    parts, nothing = _unpack(op, factors, pivots), hlo.full([0], 0, factors.dtype)
    wanted = with_pivots, with_factors, with_factors
    return [part if asked else nothing for part, asked in zip(parts, wanted, strict=True)]


def _lu_solve(
    factors: Value, pivots: Value, b: Value, batch: Sequence[Dim], left: bool, conjugated: bool
) -> Value:
    if not left:
        return adjoint(_lu_solve(factors, pivots, adjoint(b), batch, True, not conjugated))
    b, rows = shaped_as(b, batch, *b.shape[-2:]), len(batch)
    if 0 in b.extent:
        return b
    order = hlo.conform(hlo.unsqueeze(_permutation(pivots, factors.shape[-1]), -1), b.shape)
    if not conjugated:
        b = _solve_triangular(factors, hlo.take_along(b, order, rows), batch, True, True)
        return _solve_triangular(factors, b, batch, lower=False)
    b = _solve_triangular(adjoint(factors), b, batch, lower=True)
    b = _solve_triangular(adjoint(factors), b, batch, lower=False, unit=True)
    return hlo.put_along(b, order, rows, b)


@rule(aten.linalg_lu_solve.default)
def lu_solve(
    op: Op, factors: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool
) -> Value:
    _check_pivots(pivots, factors.shape[-2])
    return _lu_solve(factors, pivots, b, op.shape[:-2], left, adjoint)


def _uses_transpose(op: Op, a: Value, operands: int = 1) -> bool:
    """The factors are saved for backward, whose formula expects eager's choice."""
    traced = op.operands[0]
    require(traced and traced.strides is not None, "its operand's strides are not known")
    assert traced and traced.strides is not None
    contiguous = layout.is_dense(traced.shape, traced.strides, equal=sizes.same)
    is_real = not a.dtype.is_complex
    return contiguous and is_real and factors_transpose(op.operator.function, operands)


@rule(aten._linalg_solve_ex.default)
def solve(op: Op, a: Value, b: Value, *, left: bool, check_errors: bool) -> list[Value]:
    flipped, of_vectors = _uses_transpose(op, a, operands=2), len(op.shape) < a.ndim
    factors, pivots, info = lu_factor(
        op, transposed(a) if flipped else a, check_errors=check_errors
    )
    b, batch = (hlo.unsqueeze(b, -1), op.shape[:-1]) if of_vectors else (b, op.shape[:-2])
    x = _lu_solve(factors, pivots, b, batch, left, flipped)
    return [hlo.squeeze(x, -1) if of_vectors else x, factors, pivots, info]


@rule(aten.linalg_inv_ex.default)
def inverse(op: Op, a: Value, *, check_errors: bool) -> Pair:
    factors, pivots, info = lu_factor(op, a, check_errors=check_errors)
    identity = matrices.eye(a.shape, a.dtype)
    return _lu_solve(factors, pivots, identity, a.shape[:-2], True, False), info


def _signed_diagonal(op: Op, a: Value) -> tuple[Value, Value, Value]:
    """Numbers whose product is the determinant, the factors and the pivots."""
    factors, pivots = _lu(transposed(a) if _uses_transpose(op, a) else a)
    diagonal = matrices.diagonal(factors)
    stays = hlo.eq(pivots, hlo.iota(pivots.shape, -1, hlo.i32) + 1)
    return hlo.where(stays, diagonal, -diagonal), factors, pivots


@rule(aten._linalg_det.default)
def determinant(op: Op, a: Value) -> list[Value]:
    diagonal, *factorization = _signed_diagonal(op, a)
    return [hlo.reduce(diagonal, [-1], "multiply"), *factorization]


@rule(aten._linalg_slogdet.default)
def log_determinant(op: Op, a: Value) -> list[Value]:
    diagonal, *factorization = _signed_diagonal(op, a)
    size = hlo.absolute(diagonal)
    if a.dtype.is_complex:
        signs = hlo.where(hlo.eq(size, 0), 0, diagonal / hlo.convert(size, a.dtype))
    else:
        signs = hlo.convert(diagonal > 0, a.dtype) - hlo.convert(diagonal < 0, a.dtype)
    return [
        hlo.reduce(signs, [-1], "multiply"),
        hlo.reduce_sum(hlo.log(size), [-1]),
        *factorization,
    ]
