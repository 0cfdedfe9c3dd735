"""Ways to multiply matrices on XLA:CPU. All take whole buffers, as `hlo.dots.dot` does.

YNNPACK repacks a dot's right operand on every call, which pays only if many rows share it.
For a few rows, XLA's own loops are faster: they read the large operand once, as it is stored,
and fuse whatever produces it.
"""

import math

from dynaxla import hlo
from dynaxla.hlo import DType, Value, dots, static
from dynaxla.hlo.dots import Equation
from dynaxla.hlo.reductions import reduce_buffer
from dynaxla.lowering.storing import stored

# Rows that one loop reads side by side. More leave the prefetcher behind.
_UNROLLED_ROWS = 8
# YNNPACK cuts a product into tiles of at most this many elements, and runs each on one thread.
_TILE = 2**16
# With fewer multiplications, waking another thread costs more than it saves.
_WORTH_THREADS = 2**22


def free_letters(equation: Equation, letters: str) -> list[str]:
    return [letter for letter in letters if letter not in equation.batch + equation.summed]


def volume(x: Value, letters: str, chosen: list[str]) -> int:
    return math.prod(x.extent[letters.index(letter)] for letter in chosen)


def minor_letter(x: Value, letters: str) -> str:
    """The axis that is contiguous in memory, looking through a transpose."""
    stored = x.op.attributes.get("permutation", range(x.ndim))
    long = [axis for axis in range(x.ndim) if x.extent[axis] > 1]
    return letters[max(long, key=stored.__getitem__)] if long else ""


def grouped(x: Value, letters: str, *groups: list[str]) -> Value:
    """With one axis for each group of letters."""
    extent = dict(zip(letters, x.extent, strict=True))
    x = dots.arranged(x, letters, [letter for group in groups for letter in group])
    return static.reshape(x, [math.prod(extent[letter] for letter in group) for group in groups])


def ungrouped(product: Value, letters: list[str], equation: Equation, a: Value, b: Value) -> Value:
    extent = dict(zip(equation.left + equation.right, a.extent + b.extent, strict=True))
    product = static.reshape(product, [extent[letter] for letter in letters])
    return dots.arranged(product, letters, equation.output)


def _as_matrices(x: Value, letters: str, equation: Equation, name: str) -> tuple[Value, str]:
    """As [batch, rows, columns], and its letters. The minor axis stays so."""
    groups = {"b": equation.batch, "k": equation.summed, name: free_letters(equation, letters)}
    order = "b" * bool(equation.batch)
    order += f"k{name}" if minor_letter(x, letters) in groups[name] else f"{name}k"
    return grouped(x, letters, *(groups[key] for key in order)), order


def _runs_on_one_thread(product: Value, length: int) -> bool:
    """YNNPACK spreads the tiles of one matrix over threads, but not the matrices of a batch."""
    rows, columns = product.extent[-2:]
    is_one_tile = rows * columns <= _TILE and (rows // 2 + columns) * length < _TILE
    return is_one_tile and columns > 1 and math.prod(product.extent) * length >= _WORTH_THREADS


def ynnpack_dot(equation: Equation, dtype: DType, factors: DType, a: Value, b: Value) -> Value:
    """Operands are converted to `factors` inside YNNPACK's kernel, tile by tile.

    Barriers keep other ops from being fused into that kernel, where a maximum would drop NaN
    and a product would not be rounded before a sum.
    """
    lhs, left = _as_matrices(a, equation.left, equation, "i")
    rhs, right = _as_matrices(b, equation.right, equation, "j")
    if left.endswith("i"):
        # YNNPACK takes no transposed left operand.
        lhs, left = hlo.move_axis(lhs, -1, -2), left[:-2] + "ik"
    lhs, rhs = (hlo.convert(stored(x), factors) for x in (lhs, rhs))
    product = dots.dot_general(Equation(left, right, "bij"), lhs, rhs, dtype, True)
    if factors is dtype and dtype.is_float and _runs_on_one_thread(product, lhs.extent[-1]):
        # Multiply by a hidden 1. YNNPACK spreads an elementwise op over threads, and with it the
        # dot that is fused into that op.
        product = product * hlo.barrier(hlo.constant(1, dtype))[0]
    return ungrouped(stored(product), equation.product, equation, a, b)


def split_dot(equation: Equation, dtype: DType, run: int, a: Value, b: Value) -> Value:
    """For a small result of a long sum along both operands' major axes, `run` terms at a time.

    YNNPACK gives each thread a tile of the results, so each would read both operands whole.
    """
    parts = []
    for x, letters in ((a, equation.left), (b, equation.right)):
        rows = grouped(x, letters, equation.summed, free_letters(equation, letters))
        parts.append(static.reshape(rows, [rows.extent[0] // run, run, rows.extent[1]]))
    partial = ynnpack_dot(Equation("bki", "bkj", "bij"), dtype, dtype, *parts)
    count, *result = partial.extent
    total = column_sums(static.reshape(partial, [1, count, math.prod(result)]))
    return ungrouped(total, equation.product, equation, a, b)


def _small_operand(equation: Equation, dtype: DType, a: Value) -> Value:
    """[batch, rows, summed], computed once."""
    groups = equation.batch, free_letters(equation, equation.left), equation.summed
    return stored(grouped(hlo.convert(a, dtype), equation.left, *groups))


def row_sums(equation: Equation, dtype: DType, a: Value, b: Value) -> Value:
    """For a large `b` whose summed axis is minor: each row of it meets all of `a` at once."""
    columns = free_letters(equation, equation.right)
    small = _small_operand(equation, dtype, a)
    large = grouped(b, equation.right, equation.batch, columns, equation.summed)
    terms = hlo.convert(hlo.unsqueeze(large, 2), dtype) * hlo.unsqueeze(small, 1)
    # An axis of length one can keep XLA from vectorizing this loop, or the next.
    terms = static.reshape(terms, [*(n for n in terms.extent[:3] if n > 1), terms.extent[3]])
    [sums] = hlo.barrier(reduce_buffer.portable(terms, [terms.ndim - 1], "add"))
    letters = equation.batch + columns + free_letters(equation, equation.left)
    return ungrouped(sums, letters, equation, a, b)


def scaled_rows(equation: Equation, dtype: DType, a: Value, b: Value) -> Value:
    """For a large `b` whose summed axis is major, along which XLA does not vectorize a sum.

    One loop adds up a few scaled rows at a time, and what is left to sum is small.
    """
    columns = free_letters(equation, equation.right)
    small = _small_operand(equation, dtype, a)
    large = grouped(b, equation.right, equation.batch, equation.summed, columns)
    (batch, rows, length), width = small.extent, large.extent[2]
    step = length if length <= _UNROLLED_ROWS else _UNROLLED_ROWS
    parts = []
    for start, count, run in (
        (0, length // step, step),
        (length - length % step, 1, length % step),
    ):
        if not run:
            continue
        scales = static.reshape(hlo.narrow(small, 2, start, count * run), [batch, rows, count, run])
        scales = hlo.move_axis(scales, 1, 2)
        block = static.reshape(hlo.narrow(large, 1, start, count * run), [batch, count, run, width])
        terms = [
            hlo.narrow(scales, 3, i, 1) * hlo.convert(hlo.narrow(block, 2, i, 1), dtype)
            for i in range(run)
        ]
        partial = stored(sum(terms[1:], terms[0]))
        parts.append(column_sums(static.reshape(partial, [batch, count, rows * width])))
    return ungrouped(sum(parts[1:], parts[0]), equation.product, equation, a, b)


def column_sums(x: Value) -> Value:
    """Of [batch, rows, columns]. As a product with ones, which XLA does vectorize."""
    batch, rows, columns = x.extent
    if rows == 1:
        return static.reshape(x, [batch, columns])
    ones = hlo.full([batch, rows], 1, x.dtype)
    return ynnpack_dot(Equation("bk", "bkj", "bj"), x.dtype, x.dtype, ones, x)
