"""Have XLA compute a weight's gradient when its operands are fresh.

Nothing depends on such a dot, so XLA's scheduler leaves it to the end and keeps the gradient of
every activation until then. A barrier makes the next dot wait for it.
"""

from dynaxla.hlo.graph import Block, Instruction, Value
from dynaxla.hlo.printer import live_ops

_HEAVY = ("dot_general", "convolution")


def _barrier(values: list[Value]) -> Instruction:
    op = Instruction("optimization_barrier", values)
    op.results = [Value(op, index, x.shape, x.dtype) for index, x in enumerate(values)]
    return op


def _is_computed(x: Value) -> bool:
    while x.op.name in ("reshape", "transpose"):
        x = x.op.operands[0]
    return x.op.name not in ("argument", "broadcast_in_dim")


def finish_leaves_early(block: Block) -> None:
    live = live_ops(block)
    ops = [op for op in block.ops if op in live]
    feeds_heavy: set[Instruction] = set()
    for op in reversed(ops):
        if op.name in _HEAVY or op.regions[1:] or op in feeds_heavy:
            feeds_heavy.update(x.op for x in op.operands)
    block.ops = []
    leaves: list[Value] = []
    for op in ops:
        if op.name in _HEAVY and op not in feeds_heavy:
            leaves.append(op.results[0])
        elif op.name in _HEAVY and leaves and _is_computed(op.operands[0]):
            block.ops.append(barrier := _barrier([op.operands[0], *leaves]))
            op.operands, leaves = [barrier.results[0], op.operands[1]], []
        block.ops.append(op)
