"""Keep an update in place from reading what it has just written.

XLA moves reshapes across an update and then writes in place, although the loop that computes the
update may still read the same buffer (openxla/xla#49176). Such an update is computed in full
first. One that does not read its target, such as a new row of a KV cache, is left as it is.
"""

from collections.abc import Iterable

from dynaxla.hlo.control import barrier
from dynaxla.hlo.graph import Block, Instruction, Value
from dynaxla.hlo.rewriting import UNFUSED, live_blocks, replace_operands

_IN_PLACE = ("dynamic_update_slice", "scatter")


def _buffers_read(values: Iterable[Value]) -> set[tuple[Instruction, int]]:
    """The stored arrays that one fused loop over `values` could read."""
    found, seen, pending = set(), set(), [x for x in values if x.ndim]
    while pending:
        x = pending.pop()
        if x.op.name in (*UNFUSED, *_IN_PLACE, "argument"):
            found.add((x.op, x.index))
        elif x.op not in seen:
            seen.add(x.op)
            pending.extend(operand for operand in x.op.operands if operand.ndim)
    return found


def _detached(op: Instruction) -> list[Value]:
    target, *others = op.operands
    written = _buffers_read([target])
    return [target, *(barrier(x)[0] if written & _buffers_read([x]) else x for x in others)]


def detach_overlapping_updates(main: Block) -> None:
    for block, ops in live_blocks(main):
        replace_operands(block, {op for op in ops if op.name in _IN_PLACE}, _detached)
