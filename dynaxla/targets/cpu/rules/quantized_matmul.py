"""Quantized products: int4 in a kernel, and what torch's CPU kernels do differently."""

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.rules import quantized_matmul
from dynaxla.targets.cpu import kernel_calls, kernel_products


@quantized_matmul.leading_int4_blocks.on("cpu")
def int4_in_registers(
    x: Value, packed: Value, scales: Value, count: int, width: int, neighbours: bool
) -> Value:
    """XLA would store the weights as float32 for all but the fewest rows."""
    tile, layout = kernel_calls.tile(), (count, width, neighbours)
    is_known = packed.dtype is hlo.u8 and x.dtype in (hlo.f32, hlo.bf16, hlo.f16)
    if tile and is_known and width // 2 % tile.lanes == 0 and 0 not in x.extent:
        return kernel_products.multiply_int4(tile, x, packed, scales, *layout)
    return quantized_matmul.leading_int4_blocks.portable(x, packed, scales, *layout)


@quantized_matmul.scale_output.on("cpu")
def scale_output(product: Value, scale: Value) -> Value:
    return product * true_divide(hlo.as_value(1, scale.dtype), scale)
