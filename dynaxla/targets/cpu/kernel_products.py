"""Products in our own kernels, which read the right operand as it is stored, and pack nothing."""

import math

from dynaxla import hlo
from dynaxla.hlo import DType, Value
from dynaxla.hlo.dots import Equation
from dynaxla.ir.sizes import Dim
from dynaxla.kernels import dots, panels, tiles
from dynaxla.kernels.formats import FORMATS, GroupedInt4
from dynaxla.kernels.tasks import Shape
from dynaxla.kernels.tiles import Tile
from dynaxla.lowering.storing import stored
from dynaxla.targets.cpu import kernel_calls
from dynaxla.targets.cpu.products import free_letters, grouped, minor_letter, ungrouped, volume

# With fewer weights than this, a kernel saves less than generating it costs.
FEWEST_WEIGHTS = 2**14
# With more rows, packing the weights pays.
_MANY_ROWS = 128
# With up to this many rows, a product waits for memory rather than for arithmetic.
FEW_ROWS = 8
# Longer rows of weights crowd each other out of the first-level cache.
_LONG_ROW_BYTES = 6 * 1024
# In a shorter sum of int8, adding up the lanes takes longer than the dot instructions do.
_SHORT_INTEGER_SUM = 128


def shape_of(equation: Equation, a: Value, b: Value) -> Shape:
    left, right, _ = equation
    return Shape(
        volume(a, left, equation.batch),
        volume(a, left, free_letters(equation, left)),
        volume(b, right, free_letters(equation, right)),
        volume(a, left, equation.summed),
    )


def sums_minor(equation: Equation, b: Value) -> bool:
    return minor_letter(b, equation.right) in equation.summed


def can_multiply(tile: Tile, equation: Equation, a: Value, b: Value, dtype: DType) -> bool:
    shape, is_integer = shape_of(equation, a, b), a.dtype is b.dtype is hlo.i8 and dtype is hlo.i32
    is_float = dtype is hlo.f32 and {a.dtype.name, b.dtype.name} <= FORMATS.keys()
    if sums_minor(equation, b):
        fits = shape.length >= dots.SHORTEST and shape.columns >= tile.columns
        return fits and (is_float or is_integer)
    return is_float and shape.columns >= panels.width_of(tile, FORMATS["f32"])


def _has_instruction(tile: Tile, equation: Equation, b: Value, factors: DType) -> bool:
    """Whether the kernel would multiply narrow `factors` without widening them."""
    return sums_minor(equation, b) and tiles.has_dot(tile, factors.name)


def most_rows(tile: Tile, equation: Equation, a: Value, b: Value, factors: DType) -> float:
    """Up to which the kernel is faster than any form in plain StableHLO."""
    _, _, columns, length = shape_of(equation, a, b)
    if columns * length < FEWEST_WEIGHTS:
        return 0
    if not sums_minor(equation, b):
        return 0 if b.dtype is hlo.f32 else FEW_ROWS
    if factors in (hlo.bf16, hlo.i8) and has_better_instructions(tile, factors):
        return FEW_ROWS
    if factors is hlo.i8 and length < _SHORT_INTEGER_SUM:
        return FEW_ROWS
    if factors is hlo.i8 and tiles.has_dot(tile, "i8"):
        return math.inf
    # If the weights had another dtype, YNNPACK would lose more time converting them.
    if b.dtype is factors and length * factors.bits // 8 > _LONG_ROW_BYTES and factors.is_float:
        return tile.rows if factors is hlo.f32 else FEW_ROWS
    return _MANY_ROWS


def has_better_instructions(tile: Tile, factors: DType) -> bool:
    """Whether the CPU multiplies narrow matrices in a way that only YNNPACK may use."""
    if factors is hlo.bf16 and not tiles.has_dot(tile, "bf16"):
        return True
    return not {"amx-tile", "i8mm"}.isdisjoint(tiles.host_features())


def multiply(
    tile: Tile, equation: Equation, factors: DType, rows: Dim, a: Value, b: Value
) -> Value:
    """`factors` is the narrowest dtype that both operands may take. `rows` are the true ones."""
    shape, (left, right, _) = shape_of(equation, a, b), equation
    batch, summed, columns = equation.batch, equation.summed, free_letters(equation, right)
    is_narrow = _has_instruction(tile, equation, b, factors)
    x = grouped(a, left, batch, free_letters(equation, left), summed)
    x = stored(hlo.convert(x, factors if is_narrow or factors is hlo.i8 else hlo.f32))
    weights = hlo.convert(b, factors) if is_narrow else b
    formats = FORMATS[x.dtype.name], FORMATS[weights.dtype.name]
    if sums_minor(equation, b):
        weights = grouped(weights, right, batch, columns, summed)
        planned: dots.Plan | panels.Plan = dots.plan(tile, *formats, is_narrow, shape)
    else:
        weights = grouped(weights, right, batch, summed, columns)
        planned = panels.plan(tile, formats[1], shape)
    kernel, sizes = planned
    sizes = sizes._replace(rows=kernel_calls.prefix(rows))
    result = shape[:3], hlo.i32 if factors is hlo.i8 else hlo.f32
    [product] = kernel_calls.call(kernel, sizes, [x, stored(weights)], result)
    return ungrouped(product, equation.product, equation, a, b)


def multiply_int4(
    tile: Tile, x: Value, packed: Value, scales: Value, columns: int, width: int, neighbours: bool
) -> Value:
    """With the first `columns` outputs, which are whole blocks."""
    (rows, length), (groups, outputs, _) = x.extent, scales.extent
    weights = GroupedInt4(width, neighbours, FORMATS[scales.dtype.name])
    shape = Shape(1, rows, columns, length)
    kernel, sizes = panels.plan(tile, weights, shape, length // groups, outputs)
    sizes = sizes._replace(rows=kernel_calls.prefix(x.shape[0]))
    operands = [stored(hlo.widen(x)), packed, scales]
    return kernel_calls.call(kernel, sizes, operands, ([x.shape[0], columns], hlo.f32))[0]
