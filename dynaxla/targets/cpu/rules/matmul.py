"""Matrix products, in the forms that XLA:CPU runs without copying an operand."""

import math

from dynaxla import hlo
from dynaxla.hlo import DType, Value, dots, static
from dynaxla.hlo.dots import Equation
from dynaxla.lowering.rules import matmul

# Up to here, repacking the weight costs more than multiplying with it.
_FEW_ROWS = 128


def minor_letter(x: Value, letters: str) -> str:
    """The axis that is contiguous in memory, looking through a transpose."""
    stored = x.op.detail if x.op.name == "transpose" else range(x.ndim)
    long = [axis for axis in range(x.ndim) if x.extent[axis] > 1]
    return letters[max(long, key=stored.__getitem__)] if long else ""


def _as_matrices(x: Value, letters: str, equation: Equation, name: str) -> tuple[Value, str]:
    """The buffer as [batch, rows, columns], and its letters. The minor axis stays so."""
    free = [letter for letter in letters if letter not in equation.batch + equation.summed]
    groups = {"b": equation.batch, "k": equation.summed, name: free}
    order = "b" * bool(equation.batch)
    order += f"k{name}" if minor_letter(x, letters) in free else f"{name}k"
    x = dots.arranged(x.buffer, letters, [letter for key in order for letter in groups[key]])
    extents = iter(x.extent)
    return static.reshape(x, [math.prod(next(extents) for _ in groups[k]) for k in order]), order


@dots.dot.on("cpu")
def dot_of_matrices(equation: Equation, a: Value, b: Value, dtype: DType, exact: bool) -> Value:
    dims = dict(zip(equation.left + equation.right, a.shape + b.shape, strict=True))
    a, left = _as_matrices(a, equation.left, equation, "i")
    b, right = _as_matrices(b, equation.right, equation, "j")
    product = dots.dot_general(Equation(left, right, "bij"), a, b, dtype, exact=True)
    product = static.reshape(product, [dims[letter] for letter in equation.product])
    return dots.arranged(product, equation.product, equation.output)


@matmul.contract.on("cpu")
def contract(equation: str, a: Value, b: Value) -> Value:
    a, b = hlo.widen(a), hlo.widen(b)
    is_linear = equation == "ik,kj->ij" and b.op.name == "transpose"
    if is_linear and 1 < a.extent[0] <= _FEW_ROWS < b.extent[1]:
        # XLA:CPU repacks the right operand on each call.
        return hlo.transpose(hlo.barrier(hlo.einsum("kj,ik->ji", b, a))[0], [1, 0])
    return matmul.contract.portable(equation, a, b)
