"""Keep XLA from computing heavy ops on constants while it compiles.

Its constant folding uses an interpreter, which needs seconds for what compiled code does in a
millisecond, as when a program pools `ones_like(x)` to count the elements of each window.
"""

from dynaxla import hlo
from dynaxla.hlo.graph import Block, Instruction
from dynaxla.hlo.rewriting import live_blocks, replace_operands

_HEAVY = (
    *("reduce_window", "reduce", "convolution", "dot_general", "fft"),
    *("sort", "scatter", "gather", "func.call"),
)
# The interpreter takes about 2 µs for each element that it reads, many times over in a window.
_MOST_FOLDED_ELEMENTS = 256


def keep_heavy_constants(main: Block) -> None:
    constants: set[Instruction] = set()
    for block, ops in live_blocks(main):
        heavy: set[Instruction] = set()
        for op in ops:
            if op.name in ("if", "while", "optimization_barrier", "custom_call"):
                continue
            if all(x.op in constants for x in op.operands):
                is_large = any(
                    x.volume > _MOST_FOLDED_ELEMENTS for x in (*op.operands, *op.results)
                )
                is_heavy = op.name in _HEAVY and op.operands and is_large
                (heavy if is_heavy else constants).add(op)
        replace_operands(block, heavy, lambda op: [*hlo.barrier(op.operands[0]), *op.operands[1:]])
