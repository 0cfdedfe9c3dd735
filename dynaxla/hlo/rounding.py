"""Make products round where eager rounds them.

LLVM contracts a product and the sum that reads it into one fused multiply-add, and may do so in
one copy of a value but not in another. Then ``a * a - b * b`` is not zero for equal operands, and
no element equals its row's maximum. Within one op's rule that is welcome, as it is in eager's
kernels; across ops, or for a product with several readers, this pass prevents it.
"""

import math
from collections import Counter

from dynaxla.hlo import dtypes
from dynaxla.hlo.elementwise import is_nan, where
from dynaxla.hlo.graph import Block, Instruction
from dynaxla.hlo.rewriting import MOVES, live_blocks, wrap_results

# XLA may compute each of these with a product as its last step.
_PRODUCTS = ("multiply", "divide", "power", "rsqrt")
# These hand a value on as it is, or may be simplified until they do.
_TRANSPARENT = (*MOVES, "negate", "select", "reduce_precision", "pad", "concatenate", "gather")
# These start by adding nothing to their operand.
_NEVER_ADD = (
    *_PRODUCTS,
    *_TRANSPARENT,
    *("compare", "maximum", "minimum", "abs", "sqrt", "floor", "ceil", "convert", "is_finite"),
    *("bitcast_convert", "dot_general", "convolution", "optimization_barrier", "sort", "while"),
    "dynamic_update_slice",
)


def _is_product(op: Instruction) -> bool:
    return op.name in _PRODUCTS and op.results[0].dtype in (dtypes.f32, dtypes.f64)


def _contractible(ops: list[Instruction]) -> set[Instruction]:
    readers = Counter(producer for op in ops for producer in {x.op for x in op.operands})
    behind: dict[Instruction, set[Instruction]] = {}
    found = set()
    for op in ops:
        products = set().union(*(behind.get(x.op, ()) for x in op.operands))
        if _is_product(op):
            behind[op] = {op}
        elif op.name in _TRANSPARENT:
            behind[op] = products
        elif op.name not in _NEVER_ADD:
            found |= {p for p in products if p.location != op.location or readers[p] > 1}
    return found


def round_products(main: Block) -> None:
    """A selection on the product's own value leaves LLVM nothing to contract."""
    for block, ops in live_blocks(main):
        wrap_results(block, _contractible(ops), lambda x: where(is_nan(x), math.nan, x))
