"""Make products round where eager rounds them.

LLVM contracts a product and the sum that reads it into one fused multiply-add, and may do so in
one copy of a value but not in another. Then ``a * a - b * b`` is not zero for equal operands, and
no element equals its row's maximum. Within one op's rule that is welcome, as it is in eager's
kernels; across ops, or for a product with several readers, this pass prevents it.
"""

import functools
import math
from collections import Counter

from dynaxla.hlo import dtypes, static
from dynaxla.hlo.control import barrier
from dynaxla.hlo.elementwise import is_nan, where
from dynaxla.hlo.graph import Block, Instruction, Value
from dynaxla.hlo.overrides import overridable
from dynaxla.hlo.rewriting import MOVES, live_blocks, wrap_results

# XLA may compute each of these with a product as its last step.
_PRODUCTS = ("multiply", "divide", "power", "rsqrt")
# These hand a value on as it is, or may be simplified until they do.
_TRANSPARENT = (*MOVES, "negate", "select", "reduce_precision", "pad", "concatenate", "gather")
# None of these adds to its operand, so LLVM cannot contract a product into it.
_NEVER_ADD = (
    *_PRODUCTS,
    *_TRANSPARENT,
    *("compare", "maximum", "minimum", "abs", "sqrt", "floor", "ceil", "convert", "is_finite"),
    *("bitcast_convert", "dot_general", "convolution", "optimization_barrier", "sort", "while"),
    *("dynamic_update_slice", "custom_call"),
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


@overridable
def uncontracted(total: Value) -> Value:
    """Hide `total` from LLVM where XLA drops barriers. LLVM sees through it if no NaN can arise."""
    return where(is_nan(total), math.nan, total)


def _round_in(block: Block, products: set[Instruction]) -> None:
    # The barrier keeps the compiler from knowing the value, and dropping the sum.
    zero = functools.cache(lambda dtype: barrier(static.constant(-0.0, dtype))[0])
    wrap_results(block, products, lambda x: uncontracted(x + zero(x.dtype)))


def round_products(main: Block) -> None:
    """Adding -0 changes no number, and leaves LLVM only that sum to contract the product with."""
    for block, ops in live_blocks(main):
        _round_in(block, _contractible(ops))
