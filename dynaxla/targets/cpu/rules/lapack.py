"""Dense linear algebra by jaxlib's LAPACK kernels, which XLA:CPU calls from within a program."""

from collections.abc import Sequence

import numpy as np
import torch

from dynaxla import hlo
from dynaxla.compat import lapack
from dynaxla.errors import require
from dynaxla.hlo import DType, Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import factorizations, matrices
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.matrices import adjoint, filled, with_sizes
from dynaxla.lowering.table import Op, rule

Pair = tuple[Value, Value]

_TYPE_LETTERS = {hlo.f32: "s", hlo.f64: "d", hlo.c64: "c", hlo.c128: "z"}
_COMPLEX_ROUTINES = {"orgqr": "ungqr", "syevd": "heevd"}


def _call(
    routine: str,
    operands: Sequence[Value],
    results: Sequence[tuple[Sequence[Dim], DType]],
    **options: str,
) -> list[Value]:
    """Call `routine` on each matrix of a batch. The shapes of `results` leave out the batch."""
    lapack.initialize()
    dtype, batch = operands[0].dtype, operands[0].shape[:-2]
    types = [([*batch, *shape], result_dtype) for shape, result_dtype in results]

    def layout(rank: int) -> list[int] | None:
        """Minor to major. LAPACK's matrices are column-major."""
        is_matrix = rank == len(batch) + 2
        return [rank - 2, rank - 1, *reversed(range(rank - 2))] if is_matrix else None

    routine = _COMPLEX_ROUTINES.get(routine, routine) if dtype.is_complex else routine
    return hlo.custom_call(
        f"{lapack.KERNEL_PREFIX}{_TYPE_LETTERS[dtype]}{routine}_ffi",
        operands,
        types,
        {name: np.uint8(ord(letter)) for name, letter in options.items()},
        operand_layouts=[layout(x.ndim) for x in operands],
        result_layouts=[layout(len(shape)) for shape, _ in types],
    )


def _like(x: Value) -> tuple[Sequence[Dim], DType]:
    return x.shape[-2:], x.dtype


_INFO = (), hlo.i32


@factorizations.cholesky.on("cpu")
def potrf(a: Value) -> Pair:
    factor, info = _call("potrf", [a], [_like(a), _INFO], uplo="L")
    # OpenBLAS does not count NaN as a failure, and torch does.
    nan = matrices.first_position(hlo.is_nan(hlo.real(matrices.diagonal(factor))))
    return factor, hlo.where((nan > 0) & ((nan < info) | hlo.eq(info, 0)), nan, info)


@factorizations.triangular_solve.on("cpu")
def trsm(a: Value, b: Value, lower: bool, unit: bool) -> Value:
    options = {"uplo": "L" if lower else "U", "diag": "U" if unit else "N"}
    return _call("trsm", [a, b], [_like(b)], side="L", trans_x="N", **options)[0]


@factorizations.lu.on("cpu")
def getrf(a: Value) -> Pair:
    factors, pivots, _ = _call("getrf", [a], [_like(a), ([min(a.extent[-2:])], hlo.i32), _INFO])
    return factors, pivots


@rule(aten.geqrf.default, target="cpu")
def reflectors(op: Op, a: Value) -> Pair:
    matrices.require_lapack_dtype(a)
    *batch, m, n = a.shape
    if 0 in a.extent:
        return a, hlo.full([*batch, sizes.minimum(m, n)], 0, a.dtype)
    buffer = filled(a)
    packed, tau = _call("geqrf", [buffer], [_like(buffer), ([min(a.extent[-2:])], a.dtype)])
    return with_sizes(packed, batch, m, n), with_sizes(tau, batch, sizes.minimum(m, n))


def _product_of_reflectors(packed: Value, tau: Value, columns: Dim) -> Value:
    *batch, m, _ = packed.shape
    if 0 in packed.extent or 0 in tau.extent:
        return matrices.eye([*batch, m, columns], packed.dtype)
    buffer = filled(packed)
    tau = hlo.squeeze(
        filled(matrices.shaped_as(hlo.unsqueeze(tau, -2), batch, 1, tau.shape[-1])), -2
    )
    # The capacities too must have rows >= columns >= reflectors.
    width = max(hlo.capacity(columns), tau.extent[-1])
    missing = [max(width - buffer.extent[-2], 0), width - buffer.extent[-1]]
    buffer = hlo.pad(buffer, 0, [*[(0, 0)] * len(batch), *((0, n) for n in missing)])
    return with_sizes(_call("orgqr", [buffer, tau], [_like(buffer)])[0], batch, m, columns)


@rule(aten.linalg_householder_product.default, target="cpu")
def householder_product(op: Op, packed: Value, tau: Value) -> Value:
    matrices.require_lapack_dtype(packed, tau)
    return _product_of_reflectors(packed, tau, packed.shape[-1])


@rule(aten.ormqr.default, target="cpu")
def apply_reflectors(op: Op, packed: Value, tau: Value, x: Value, left: bool, flip: bool) -> Value:
    matrices.require_lapack_dtype(packed, tau, x)
    if not left:
        return adjoint(apply_reflectors(op, packed, tau, adjoint(x), True, not flip))
    count = tau.shape[-1]
    if 0 in tau.extent:
        return x
    # The product is I - V T V^H, and T is the inverse of a triangular matrix. Scaled by tau, that
    # one has a unit diagonal, so a reflector whose tau is zero needs no special case.
    packed = matrices.leading(packed, packed.shape[-2], count)
    below = matrices.diagonal_offsets(packed.shape) < 0
    v = hlo.where(below, packed, matrices.eye(packed.shape, packed.dtype))
    tau = hlo.unsqueeze(hlo.conjugate(tau) if flip else tau, -1)
    batch = v.shape[:-2]
    gram = matrices.shaped_as(tau * matrices.product(adjoint(v), v), batch, count, count)
    sides = matrices.shaped_as(tau * matrices.product(adjoint(v), x), batch, count, x.shape[-1])
    solved = trsm(filled(gram), filled(sides), lower=flip, unit=True)
    return x - matrices.product(v, with_sizes(solved, batch, count, x.shape[-1]))


@rule(aten.linalg_qr.default, target="cpu")
def qr(op: Op, a: Value, mode: str) -> Pair:
    packed, tau = reflectors(op, a)
    inner = a.shape[-2] if mode == "complete" else tau.shape[-1]
    r = matrices.upper_triangle(matrices.leading(packed, inner, a.shape[-1]))
    q = hlo.full([0], 0, a.dtype) if mode == "r" else _product_of_reflectors(packed, tau, inner)
    return q, r


def _exact_buffer(a: Value) -> Value:
    """Padding would add eigenvalues or singular values, so the matrix sizes stay exact."""
    matrices.require_lapack_dtype(a)
    return filled(matrices.shaped_as(a, a.shape[:-2], int(a.shape[-2]), int(a.shape[-1])))


@rule(aten._linalg_eigh.default, target="cpu")
def eigh(op: Op, a: Value, triangle: str, with_vectors: bool) -> Pair:
    buffer, batch, n = _exact_buffer(a), a.shape[:-2], int(a.shape[-1])
    results = [_like(buffer), ([n], a.dtype.real), _INFO]
    options = {"mode": "V" if with_vectors else "N", "uplo": triangle.upper()}
    vectors, values, info = _call("syevd", [buffer], results, **options)
    hlo.check(hlo.eq(info, 0), "linalg.eigh: the algorithm failed to converge")
    vectors = with_sizes(vectors, batch) if with_vectors else hlo.full([0], 0, a.dtype)
    return with_sizes(values, batch), vectors


@rule(aten._linalg_svd.default, target="cpu")
def svd(op: Op, a: Value, full: bool, with_vectors: bool) -> list[Value]:
    buffer, batch = _exact_buffer(a), a.shape[:-2]
    m, n = buffer.extent[-2:]
    k, full = min(m, n), full and with_vectors
    shapes = [m, m if full else k], [n if full else k, n]
    if 0 in a.extent:
        u, vh = (matrices.eye([*batch, *shape], a.dtype) for shape in shapes)
        values = hlo.full([*batch, k], 0, a.dtype.real)
    else:
        hlo.check(~hlo.is_nan(buffer), "linalg.svd: the input matrix contained non-finite values")
        # On an infinity LAPACK may never return, where eager gives NaN.
        is_finite = hlo.is_finite(hlo.real(buffer)) & hlo.is_finite(hlo.imag(buffer))
        results = [_like(buffer), ([k], a.dtype.real), *((s, a.dtype) for s in shapes), _INFO]
        mode = "A" if full else "S" if with_vectors else "N"
        _, *parts, info = _call("gesdd", [hlo.where(is_finite, buffer, 0)], results, mode=mode)
        hlo.check(hlo.eq(info, 0), "linalg.svd: the algorithm failed to converge")
        sound = hlo.reduce_min(is_finite, [-2, -1])
        values, u, vh = (
            with_sizes(hlo.where(_spread(sound, part), part, float("nan")), batch) for part in parts
        )
    nothing = hlo.full([0], 0, a.dtype)
    return [u, values, vh] if with_vectors else [nothing, values, nothing]


def _spread(per_matrix: Value, like: Value) -> Value:
    return hlo.broadcast_in_dim(per_matrix, like.shape, range(per_matrix.ndim))


@rule(aten.linalg_pinv.atol_rtol_tensor, target="cpu")
def pseudo_inverse(
    op: Op, a: Value, *, atol: Value | None, rtol: Value | None, hermitian: bool
) -> Value:
    given = [tolerance for tolerance in (atol, rtol) if tolerance is not None]
    require(not any(t.dtype.is_complex for t in given), "a tolerance is complex")
    require(all(t.ndim <= a.ndim - 2 for t in given), "a tolerance has more axes than the batch")
    if hermitian:
        values, u = eigh(op, a, "L", with_vectors=True)
        vh = adjoint(u)
    else:
        u, values, vh = svd(op, a, full=False, with_vectors=True)
    absolute = hlo.constant(0, hlo.f64) if atol is None else hlo.convert(atol, hlo.f64)
    if rtol is None:
        eps = torch.finfo(torch.float32 if values.dtype is hlo.f32 else torch.float64).eps
        default = hlo.constant(eps * int(sizes.maximum(*a.shape[-2:])), hlo.f64)
        rtol = hlo.where(absolute > 0, 0, default)
    size = hlo.convert(hlo.absolute(values), hlo.f64)
    limit = hlo.maximum(absolute, hlo.convert(rtol, hlo.f64) * hlo.reduce_max(size, [-1]))
    inverted = hlo.convert(hlo.where(size > hlo.unsqueeze(limit, -1), 1 / values, 0), a.dtype)
    return matrices.product(adjoint(vh) * hlo.unsqueeze(inverted, -2), adjoint(u))
