"""Have XLA compute a weight's gradient as soon as its operands are ready.

Nothing depends on such a dot, so XLA's scheduler leaves it to the end and keeps the gradient of
every activation until then. A barrier makes the next dot wait for it.
"""

from dynaxla.hlo.control import barrier
from dynaxla.hlo.graph import Block, Instruction, Value, live_ops
from dynaxla.hlo.rewriting import behind, replace_operands

_HEAVY = ("dot_general", "convolution", "custom_call")


def _is_heavy(op: Instruction) -> bool:
    """A custom call that runs no kernel is only an annotation."""
    return op.name in _HEAVY and (op.name != "custom_call" or bool(op.kernels))


def _is_computed(x: Value) -> bool:
    return behind(x, ("reshape", "transpose")).op.name not in ("argument", "broadcast_in_dim")


def finish_leaves_early(block: Block) -> None:
    """A leaf is a heavy op that no other heavy op, loop or branch depends on."""
    live = live_ops(block)
    ops = [op for op in block.ops if op in live]
    feeds_heavy: set[Instruction] = set()
    for op in reversed(ops):
        if _is_heavy(op) or op.regions[1:] or op in feeds_heavy:
            feeds_heavy.update(x.op for x in op.operands)
    leaves: list[Value] = []
    awaited: dict[Instruction, list[Value]] = {}
    for op in filter(_is_heavy, ops):
        if op not in feeds_heavy:
            leaves.append(op.results[0])
        elif leaves and op.operands and _is_computed(op.operands[0]):
            awaited[op], leaves = leaves, []
    replace_operands(
        block, awaited, lambda op: [barrier(op.operands[0], *awaited[op])[0], *op.operands[1:]]
    )
