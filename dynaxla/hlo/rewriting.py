"""Helpers for the passes that rewrite a module after its ops have been emitted."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Block, Instruction, Value, builder, emit, live_ops

MOVES = ("broadcast_in_dim", "reshape", "transpose", "slice", "dynamic_slice", "reverse")
"""These only change where an element is found."""
UNFUSED = (
    *("dot_general", "convolution", "fft", "sort", "custom_call"),
    *("if", "while", "optimization_barrier"),
)
"""XLA stores the results of these, and never computes them within a reader's loop."""


def behind(x: Value, names: Collection[str]) -> Value:
    """The value that `x` comes from, going back through the ops `names`."""
    while x.op.name in names:
        x = x.op.operands[0]
    return x


def live_blocks(main: Block) -> list[tuple[Block, list[Instruction]]]:
    """The function's body, and those of its loops, branches and callees, each with its live ops."""
    live, blocks = live_ops(main), [main]
    for block in blocks:
        inner = (op.bodies for op in block.ops if op.name in ("if", "while", "func.call"))
        blocks += [r for r in dict.fromkeys(r for each in inner for r in each) if r not in blocks]
    return [(block, [op for op in block.ops if op in live]) for block in blocks]


@contextlib.contextmanager
def _rebuilding(block: Block) -> Iterator[list[Instruction]]:
    """Yields the block's ops, to be appended to it again between new ones."""
    current, ops = builder(), block.ops
    outer, current.block, block.ops, block.emitted = current.block, block, [], {}
    try:
        yield ops
    finally:
        current.block, current.location = outer, ""


def rebuild(
    block: Block, chosen: Collection[Instruction], build: Callable[[Instruction], Value]
) -> None:
    """Compute each chosen op's result as ``build(op)`` does, which must end in a new op."""
    with _rebuilding(block) as ops:
        for op in ops:
            if op in chosen:
                builder().location = op.location
                last = build(op).op
                # Readers hold `op` itself, so it becomes that last op.
                assert block.ops.pop() is last
                block.emitted.clear()
                op.name, op.operands, op.attributes = last.name, last.operands, last.attributes
                op.regions = last.regions
            block.ops.append(op)


def again(op: Instruction, operands: Sequence[Value], dtype: DType) -> Value:
    """The same op on other operands, as a whole buffer."""
    extent = op.results[0].extent
    return emit(op.name, operands, extent, dtype, op.attributes, op.regions)


def wrap_results(
    block: Block, chosen: Collection[Instruction], wrap: Callable[[Value], Value]
) -> None:
    """Have the readers of each chosen op read ``wrap(result)``."""
    rebuild(block, chosen, lambda op: wrap(again(op, op.operands, op.results[0].dtype)))


def replace_operands(
    block: Block, chosen: Collection[Instruction], new: Callable[[Instruction], Sequence[Value]]
) -> None:
    with _rebuilding(block) as ops:
        for op in ops:
            if op in chosen:
                builder().location = op.location
                op.operands = new(op)
            block.ops.append(op)
