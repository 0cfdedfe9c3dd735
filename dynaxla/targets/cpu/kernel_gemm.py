"""Products of many rows in our own kernel. product_epilogues.py adds the ops that follow."""

from dynaxla import hlo
from dynaxla.hlo import DType, Value, static
from dynaxla.hlo.dots import Equation
from dynaxla.hlo.rewriting import behind
from dynaxla.ir.sizes import Dim
from dynaxla.kernels import gemm, library, tiles
from dynaxla.kernels.formats import FORMATS, WIDENED_INT8
from dynaxla.kernels.gemm import Layout
from dynaxla.kernels.tasks import Shape
from dynaxla.kernels.tiles import Tile
from dynaxla.lowering.storing import stored
from dynaxla.targets.cpu import kernel_calls, kernel_products
from dynaxla.targets.cpu.kernel_products import shape_of
from dynaxla.targets.cpu.products import free_letters, grouped, ungrouped

# With more rows than this, packing the weights pays.
_PACKING_ROWS = 96
# With fewer multiplications, the kernel saves less than generating it costs.
_LEAST_WORK = 2**21
# With fewer words in a sum, storing it takes too large a share of the time.
_SHORT_SUM = 64
# A last, partial panel computes some columns again. This is their largest share of all.
_MOST_WASTE = 0.1


def _is_widened(tile: Tile, factors: DType) -> bool:
    return factors is hlo.i8 and not tiles.has_dot(tile, "i8")


def _fits(tile: Tile, shape: Shape, factors: DType) -> bool:
    if factors not in (hlo.f32, hlo.i8) and not tiles.has_dot(tile, factors.name):
        return False
    words, rest = divmod(shape.length * (16 if _is_widened(tile, factors) else factors.bits), 32)
    return shape.columns >= gemm.WIDTH and words >= gemm.SHORTEST and not rest


def _beats_ynnpack(tile: Tile, shape: Shape, factors: DType) -> bool:
    _, rows, columns, length = shape
    if factors is not hlo.f32 and kernel_products.has_better_instructions(tile, factors):
        return False
    return (
        # It has been timed only on x86-64.
        tile.architecture == "x86_64"
        and rows > kernel_products.FEW_ROWS
        and columns * length >= max(kernel_products.FEWEST_WEIGHTS, _LEAST_WORK / rows)
        and length * factors.bits >= _SHORT_SUM * 32
        and -columns % gemm.WIDTH <= columns * _MOST_WASTE
    )


def can_multiply(tile: Tile, equation: Equation, a: Value, b: Value, factors: DType) -> bool:
    is_known = {a.dtype.name, b.dtype.name} <= FORMATS.keys()
    return is_known and _fits(tile, shape_of(equation, a, b), factors)


def wins(tile: Tile, equation: Equation, a: Value, b: Value, factors: DType) -> bool:
    shape, rival = (
        shape_of(equation, a, b),
        kernel_products.most_rows(tile, equation, a, b, factors),
    )
    if not kernel_products.sums_minor(equation, b) and b.dtype is hlo.f32:
        # No kernel for few rows reads this layout, and YNNPACK packs it quickly.
        rival = _PACKING_ROWS / 2
    return shape.rows > min(rival, _PACKING_ROWS) and _beats_ynnpack(tile, shape, factors)


def panel_shape(shape: Shape, dtype: DType) -> tuple[int, int] | None:
    """The columns of a strip and the elements of a word, if frozen weights are best packed."""
    tile = library.best_tile()
    if not tile or shape.columns % gemm.WIDTH or not _fits(tile, shape, dtype):
        return None
    if _is_widened(tile, dtype):
        return None
    return (gemm.strip_of(tile), 32 // dtype.bits) if _beats_ynnpack(tile, shape, dtype) else None


def as_packed(tile: Tile, equation: Equation, b: Value, factors: DType) -> Value | None:
    """The panels that `b` is a mere rearrangement of, as passes/freezing.py leaves it."""
    if b.dtype is not factors or b.ndim != 2 or equation.summed != [equation.right[0]]:
        return None
    if _is_widened(tile, factors):
        return None
    (length, columns), per_word = b.extent, 32 // factors.bits
    if equation.batch or columns % gemm.WIDTH or behind(b, ["reshape"]).op.name != "transpose":
        return None
    strip = gemm.strip_of(tile)
    split = static.reshape(b, [length // per_word, per_word, columns // strip, strip])
    panels = hlo.transpose(split, [2, 0, 3, 1])
    return panels if panels.op.name != "transpose" else None


def multiply(
    tile: Tile, equation: Equation, factors: DType, rows: Dim, a: Value, b: Value
) -> Value:
    """`factors` is float32, int8, or a dtype that the tile has a dot instruction for."""
    shape, (left, right, _), batch = shape_of(equation, a, b), equation, equation.batch
    x = hlo.convert(grouped(a, left, batch, free_letters(equation, left), equation.summed), factors)
    axes = free_letters(equation, right), equation.summed
    if (weights := as_packed(tile, equation, b, factors)) is not None:
        layout = Layout.PACKED
    elif kernel_products.sums_minor(equation, b):
        layout, weights = Layout.LINEAR, grouped(b, right, batch, *axes)
    else:
        layout, weights = Layout.MATRIX, grouped(b, right, batch, *reversed(axes))
    weights = weights if factors is hlo.f32 else hlo.convert(weights, factors)
    inputs = FORMATS[factors.name]
    if _is_widened(tile, factors):
        x, inputs = hlo.convert(x, hlo.i16), WIDENED_INT8
    kernel, sizes = gemm.plan(tile, inputs, FORMATS[weights.dtype.name], layout, shape)
    sizes = sizes.for_rows(kernel_calls.true_rows(rows))
    operands = [stored(x ^ -128 if kernel.is_offset else x), stored(weights)]
    result = shape[:3], hlo.i32 if factors is hlo.i8 else hlo.f32
    [product] = kernel_calls.call(kernel, sizes, operands, result)
    return ungrouped(product, equation.product, equation, a, b)
