"""Matrix products."""

from dynaxla import hlo
from dynaxla.hlo import Operand, Value
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.context import settings
from dynaxla.lowering.promotion import cast, literal, rounded
from dynaxla.lowering.table import Op, rule

_EQUATIONS = {(1, 1): "k,k->", (2, 1): "ik,k->i", (2, 2): "ik,kj->ij", (3, 3): "bik,bkj->bij"}


def accumulator(a: Value, b: Value) -> hlo.DType:
    return (a.dtype if a.dtype.is_float else b.dtype).widened


@hlo.overridable
def contract(equation: str, a: Value, b: Value) -> Value:
    """`hlo.einsum` of operands as they are stored, accumulated and returned in at least float32."""
    wide = accumulator(a, b)
    if a.dtype is not b.dtype:
        a, b = hlo.convert(a, wide), hlo.convert(b, wide)
    return hlo.einsum(equation, a, b, wide, exact=settings().matmul_precision == "ieee")


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(op: Op, a: Value, b: Value) -> Value:
    return contract(_EQUATIONS[a.ndim, b.ndim], a, b)


@rule(aten.vdot)
def vdot(op: Op, a: Value, b: Value) -> Value:
    return matmul(op, hlo.conjugate(a), b)


def _combine(bias: Value, product: Value, beta: Operand, alpha: Operand) -> Value:
    if literal(alpha) != 1:
        product = product * cast(alpha, product.dtype)
    bias = cast(bias, product.dtype)
    if literal(beta) != 1:
        # With beta = 0 the bias is ignored, even if it is NaN.
        beta = cast(beta, product.dtype)
        bias = hlo.where(hlo.eq(beta, 0), 0, bias * beta)
    return product + bias


@rule(aten.addmm.default, aten.baddbmm.default)
def add_matmul(op: Op, bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    return _combine(bias, matmul(op, a, b), beta, alpha)


@rule(aten.addmv)
def add_matvec(op: Op, bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    return _combine(bias, matmul(op, a, b), rounded(beta, op.dtype), rounded(alpha, op.dtype))


@rule(aten.addbmm)
def add_batch_sum(
    op: Op, bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand
) -> Value:
    return _combine(bias, contract("bik,bkj->ij", a, b), beta, alpha)
