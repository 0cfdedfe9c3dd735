"""What passes over a built function share."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from dynaxla.hlo.graph import Block, Instruction, Value, builder
from dynaxla.hlo.printer import bodies, live_ops

MOVES = ("broadcast_in_dim", "reshape", "transpose", "slice", "dynamic_slice", "reverse")
"""These only change where an element is found."""
UNFUSED = ("dot_general", "convolution", "fft", "sort", "if", "while", "optimization_barrier")
"""XLA stores the results of these, and never computes them within a reader's loop."""


def live_blocks(main: Block) -> list[tuple[Block, list[Instruction]]]:
    """The function's body, and those of its loops, branches and callees, each with its live ops."""
    live, blocks = live_ops(main), [main]
    for block in blocks:
        inner = (bodies(op) for op in block.ops if op.name in ("if", "while", "func.call"))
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


def wrap_results(
    block: Block, chosen: Collection[Instruction], wrap: Callable[[Value], Value]
) -> None:
    """Have the readers of each chosen op read ``wrap(result)``, which must end in a new op."""
    with _rebuilding(block) as ops:
        for op in ops:
            if op in chosen:
                # Readers hold `op` itself, so a copy does its work and it becomes the wrapper.
                work, result = dataclasses.replace(op), op.results[0]
                work.results = [Value(work, 0, result.shape, result.dtype)]
                block.ops.append(work)
                builder().location = op.location
                last = wrap(work.results[0].buffer).op
                assert block.ops.pop() is last
                op.name, op.operands, op.attributes = last.name, last.operands, last.attributes
                op.regions, op.detail = last.regions, last.detail
            block.ops.append(op)


def replace_operands(
    block: Block, chosen: Collection[Instruction], new: Callable[[Instruction], Sequence[Value]]
) -> None:
    with _rebuilding(block) as ops:
        for op in ops:
            if op in chosen:
                builder().location = op.location
                op.operands = new(op)
            block.ops.append(op)
