"""What torch's CPU kernels do differently in quantized products."""

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.rules import quantized_matmul


@quantized_matmul.scale_output.on("cpu")
def scale_output(product: Value, scale: Value) -> Value:
    return product * true_divide(hlo.as_value(1, scale.dtype), scale)
