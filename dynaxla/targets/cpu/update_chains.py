"""Have a long chain of writes to one tensor run in place, one after another.

XLA would fuse the chain into each loop that reads it, and so test every element against every
write. Or it would put off the readers, and keep a copy of the tensor for each. A barrier before a
write ends the fusion, and makes the write wait for the reductions and products of the last state.
"""

from dynaxla.hlo.control import barrier
from dynaxla.hlo.graph import Block, Instruction, Value, live_ops
from dynaxla.hlo.rewriting import MOVES, UNFUSED, replace_operands

_WRITES = ("dynamic_update_slice", "scatter")
_STORED = ("reduce", "reduce_window", *UNFUSED)
# A chain this short is cheap to fuse, which may spare it a copy of its target.
_LONGEST_FUSED = 2


def _previous_write(op: Instruction) -> Instruction | None:
    source = op.operands[0].op
    while source.name in (*MOVES, "convert", "bitcast_convert", "optimization_barrier"):
        source = source.operands[0].op
    return source if source.name in _WRITES else None


def _awaited(ops: list[Instruction]) -> dict[Instruction, list[Value]]:
    """For each write that is far down a chain, the earlier results that read its target."""
    length: dict[Instruction | None, int] = {None: 0}
    sees: dict[Instruction, dict[Instruction, None]] = {}
    readers: dict[Instruction | None, list[Value]] = {}
    awaited = {}
    for op in ops:
        seen = {write: None for x in op.operands for write in sees.get(x.op, ())}
        if op.name in _WRITES:
            previous = _previous_write(op)
            length[op], sees[op] = length.get(previous, 0) + 1, {op: None}
            if length[op] > _LONGEST_FUSED:
                awaited[op] = readers.pop(previous, [])
        elif op.name in _STORED and op.name != "optimization_barrier":
            for write in seen:
                readers.setdefault(write, []).append(op.results[0])
        else:
            sees[op] = seen
    return awaited


def run_in_place(main: Block) -> None:
    """Not within loops, where XLA refuses a barrier if it makes one kernel of them."""
    live = live_ops(main)
    awaited = _awaited([op for op in main.ops if op in live])
    replace_operands(
        main, awaited, lambda op: [barrier(op.operands[0], *awaited[op])[0], *op.operands[1:]]
    )
