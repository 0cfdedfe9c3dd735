"""Leave integer convolutions, which cuDNN lacks, to ATen."""

from typing import Any

from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.table import Op, rule


@rule(aten.convolution, aten.convolution_backward, target="cuda")
def only_of_floats(op: Op, x: Value, *rest: Any) -> Any:
    require(not x.dtype.is_integer, "cuDNN does not convolve integers")
    return NotImplemented
