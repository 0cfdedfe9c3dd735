"""Stop XLA:CPU from recomputing a value in every loop that reads it.

XLA copies cheap ops into each of their consumers. A residual stream is cheap at every step, so
each layer would add up the outputs of all layers before it, three times over. A barrier after
such a value makes XLA compute it once and store it.
"""

import math

from dynaxla.hlo.graph import Block, Instruction, Value
from dynaxla.hlo.printer import live_ops

_MOVES = ("broadcast_in_dim", "reshape", "transpose", "slice", "reverse", "iota", "constant")
_OWN_LOOP = (
    "reduce",
    "reduce_window",
    "dot_general",
    "convolution",
    "fft",
    "sort",
    "scatter",
    "if",
    "while",
    "optimization_barrier",
)
_FREE = (*_MOVES, "reduce_precision")
_MOST_WORK = 6
_SMALLEST = 256


def _volume(value: Value) -> int:
    return math.prod(value.extent)


def _dear_to_repeat(ops: list[Instruction]) -> set[Instruction]:
    """The ops whose fused loop would read two large arrays, or do a lot for each element."""
    inputs: dict[Instruction, set[Instruction]] = {}
    work: dict[Instruction, int] = {}
    for op in ops:
        if op.name not in _OWN_LOOP:
            large = {x.op for x in op.operands if 2 * _volume(x) > _volume(op.results[0])}
            large = {x for x in large if x.name != "broadcast_in_dim"}
            inputs[op] = set(list(set().union(*(inputs.get(x, {x}) for x in large)))[:2])
            before = sum(work.get(x, 0) for x in large)
            work[op] = min(before + (op.name not in _FREE), _MOST_WORK + 1)
    dear = {op for op in inputs if len(inputs[op]) > 1 or work[op] > _MOST_WORK}
    return {op for op in dear if op.name not in _MOVES and _volume(op.results[0]) >= _SMALLEST}


def store_shared_values(block: Block) -> None:
    live = live_ops(block)
    ops = [op for op in block.ops if op in live]
    dear = _dear_to_repeat(ops)
    loops: dict[Instruction, set[object]] = {op: set() for op in ops}
    for value in block.results:
        loops.get(value.op, set()).add(value.op)
    rewritten = []
    for op in reversed(ops):
        store = op in dear and len(loops[op]) > 1
        for operand in op.operands:
            if operand.op in loops:
                loops[operand.op].update({op} if store or op.name in _OWN_LOOP else loops[op])
        rewritten += [op, _move_behind_barrier(op)] if store else [op]
    block.ops = rewritten[::-1]


def _move_behind_barrier(op: Instruction) -> Instruction:
    """Turn `op` into a barrier, which its readers keep, on a new op that does the work."""
    work = Instruction(op.name, op.operands, op.attributes, op.regions, (), op.location, op.detail)
    work.results = [Value(work, r.index, r.shape, r.dtype) for r in op.results]
    op.name, op.operands, op.attributes, op.regions = "optimization_barrier", work.results, "", ()
    return work
