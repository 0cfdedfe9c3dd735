"""Have XLA compute a weight's gradient when its operands are fresh.

Nothing depends on such a dot, so XLA's scheduler leaves it to the end and keeps the gradient of
every activation until then. A barrier makes the next dot wait for it.
"""

from dynaxla.hlo.graph import Block, Instruction, Value, live_ops

_HEAVY = ("dot_general", "convolution", "custom_call")


def _is_heavy(op: Instruction) -> bool:
    """A custom call that runs no kernel is only an annotation."""
    return op.name in _HEAVY and (op.name != "custom_call" or bool(op.kernels))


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
        if _is_heavy(op) or op.regions[1:] or op in feeds_heavy:
            feeds_heavy.update(x.op for x in op.operands)
    block.ops = []
    leaves: list[Value] = []
    for op in ops:
        if _is_heavy(op) and op not in feeds_heavy:
            leaves.append(op.results[0])
        elif _is_heavy(op) and leaves and op.operands and _is_computed(op.operands[0]):
            block.ops.append(barrier := _barrier([op.operands[0], *leaves]))
            op.operands, leaves = [barrier.results[0], *op.operands[1:]], []
        block.ops.append(op)
