"""Which form a matrix product takes, by its shape, its dtypes and the processor."""

import functools

from dynaxla import hlo
from dynaxla.hlo import DType, Value, dots
from dynaxla.hlo.axes import merge
from dynaxla.hlo.dots import Equation
from dynaxla.hlo.rewriting import UNFUSED
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import tuning
from dynaxla.lowering.context import settings
from dynaxla.lowering.rules import matmul
from dynaxla.targets.cpu import host, kernel_calls, kernel_gemm, kernel_products, products
from dynaxla.targets.cpu.narrow import as_stored
from dynaxla.targets.cpu.products import free_letters, minor_letter, volume

# With up to this many rows, XLA's own loops keep up with memory. With more, YNNPACK is faster.
_LOOP_ROWS = 3
# The same limit, where YNNPACK would first need a copy of the large operand.
_LOOP_ROWS_WITHOUT_COPY = 8
# With up to this many rows, YNNPACK's repacking of the weight costs more than the product.
_FEW_ROWS = 128
# If no side of a matrix is longer than this, calling YNNPACK costs more than the product.
_TINY = 8
# A loop keeps few running totals, so it loses accuracy on longer sums.
_LONGEST_LOOP_SUM = 2**15
# A sum this long, to no more results than this, is split into runs of one of these lengths.
_LONG_SUM, _FEW_RESULTS, _RUNS = 2**13, 10_000, range(392, 127, -1)
_READ_BY_YNNPACK = (hlo.f64, hlo.f32, hlo.bf16, hlo.i8, hlo.u8)


@matmul.contract.on("cpu")
def contract(equation: str, a: Value, b: Value) -> Value:
    """Each form widens its operands by itself."""
    exact = settings().matmul_precision != "bf16"
    return hlo.einsum(equation, a, b, matmul.accumulator(a, b), exact)


def _is_in_memory(x: Value) -> bool:
    """Or else XLA would have to compute and store it for YNNPACK."""
    while x.op.name in ("reshape", "transpose"):
        x = x.op.operands[0]
    return x.op.name in (*UNFUSED, "argument")


def _free_counts(equation: Equation, a: Value, b: Value) -> tuple[int, int]:
    left, right, _ = equation
    rows = volume(a, left, free_letters(equation, left))
    return rows, volume(b, right, free_letters(equation, right))


def _factor_type(equation: Equation, a: Value, b: Value, dtype: DType, exact: bool) -> DType:
    """The dtype to which both operands are converted before they are multiplied."""
    if dtype is hlo.f32 and host.has_bfloat16_products():
        is_lossless = {a.dtype, b.dtype} <= {hlo.bf16, hlo.i8, hlo.u8}
        # Converting an operand to bfloat16 costs a pass over memory: see `CPU.flags_for`.
        is_as_stored = a.dtype is b.dtype is hlo.bf16 and not equation.batch
        is_worth_it = is_as_stored or min(_free_counts(equation, a, b)) > _FEW_ROWS
        return hlo.bf16 if is_worth_it and (is_lossless or not exact) else dtype
    return hlo.i8 if a.dtype is b.dtype is hlo.i8 and dtype is hlo.i32 else dtype


def _swapped(form: tuning.Form) -> tuning.Form:
    return lambda a, b: form(b, a)


@dots.dot.on("cpu")
def dot(equation: Equation, a: Value, b: Value, dtype: DType, exact: bool) -> Value:
    dims = dict(zip(equation.left + equation.right, a.shape + b.shape, strict=True))
    shape = [dims[letter] for letter in equation.output]
    if 0 in a.extent + b.extent:
        return hlo.full(shape, 0, dtype)
    a, b = as_stored(a).buffer, as_stored(b).buffer
    factors = _factor_type(equation, a, b, dtype, exact)
    forms = _forms(equation, a, b, dtype, factors, dims)
    return tuning.choose(f"dot {equation} {dtype} {exact}", forms, a, b).labelled(shape)


def _forms(
    equation: Equation, a: Value, b: Value, dtype: DType, factors: DType, dims: dict[str, Dim]
) -> dict[str, tuning.Form]:
    """The best comes first. `dims` are the true sizes."""
    left, right, output = equation
    rows, columns = _free_counts(equation, a, b)
    if rows > columns and columns <= _LOOP_ROWS_WITHOUT_COPY:
        mirrored = _forms(Equation(right, left, output), b, a, dtype, factors, dims)
        return {name: _swapped(form) for name, form in mirrored.items()}
    forms, tile = _plain_forms(equation, a, b, dtype, factors), kernel_calls.tile()
    if not tile:
        return forms
    true_rows = merge(dims[letter] for letter in free_letters(equation, left))
    problem, bound = (tile, equation, a, b, factors), (tile, equation, factors, true_rows)
    if kernel_products.can_multiply(tile, equation, a, b, dtype):
        forms["kernel"] = functools.partial(kernel_products.multiply, *bound)
        # A loop computes the large operand as it goes, where the kernel would need it stored.
        is_fused = "loop" in forms and not _is_in_memory(b)
        if not is_fused and rows <= kernel_products.most_rows(*problem):
            forms = tuning.preferring("kernel", forms)
    if kernel_gemm.can_multiply(*problem):
        forms["gemm"] = functools.partial(kernel_gemm.multiply, *bound)
        if kernel_gemm.as_packed(tile, equation, b, factors) is not None:
            # Any other form would first have to unpack it.
            return {"gemm": forms["gemm"]}
        if "split" not in forms and kernel_gemm.wins(*problem):
            forms = tuning.preferring("gemm", forms)
    return forms


def _plain_forms(
    equation: Equation, a: Value, b: Value, dtype: DType, factors: DType
) -> dict[str, tuning.Form]:
    left, right, output = equation
    mirrored = Equation(right, left, output)
    rows, columns = _free_counts(equation, a, b)
    forms: dict[str, tuning.Form] = {
        "dot": functools.partial(products.ynnpack_dot, equation, dtype, factors),
        "swapped dot": _swapped(functools.partial(products.ynnpack_dot, mirrored, dtype, factors)),
    }
    length = volume(a, left, equation.summed)
    sums_minor = minor_letter(b, right) in equation.summed
    if rows <= _LOOP_ROWS_WITHOUT_COPY and not dtype.is_complex and length <= _LONGEST_LOOP_SUM:
        loop = products.row_sums if sums_minor and length > _TINY else products.scaled_rows
        forms["loop"] = functools.partial(loop, equation, dtype)
        needs_copy = b.dtype not in _READ_BY_YNNPACK or not _is_in_memory(b)
        if rows <= _LOOP_ROWS or needs_copy or max(columns, length) <= _TINY:
            return tuning.preferring("loop", forms)
    if minor_letter(a, left) not in equation.summed and length > 1:
        # YNNPACK would need a transposed copy of the left operand. Swap the two if the other one
        # needs no copy, or is smaller.
        is_better_swapped = sums_minor or columns < rows
        is_narrow = length >= _LONG_SUM and rows * columns <= _FEW_RESULTS and factors is dtype
        run = next((run for run in _RUNS if length % run == 0), 0)
        if is_narrow and run and dtype.is_float and not sums_minor and not equation.batch:
            return {"split": functools.partial(products.split_dot, equation, dtype, run), **forms}
    else:
        # YNNPACK repacks only the right operand, so put a large weight on the left.
        has_few_rows = rows <= _FEW_ROWS < columns
        is_better_swapped = sums_minor and has_few_rows and not equation.batch
    return tuning.preferring("swapped dot" if is_better_swapped else "dot", forms)
