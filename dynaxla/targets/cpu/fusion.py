"""Limit what XLA:CPU fuses: above all, stop it recomputing a value in every loop that reads it.

XLA copies cheap ops into each of their consumers. A residual stream is cheap at every step, so
each layer would add up the outputs of all layers before it, three times over. A barrier after
such a value makes XLA compute it once and store it.
"""

from dynaxla.hlo.control import barrier
from dynaxla.hlo.graph import Block, Instruction, live_ops
from dynaxla.hlo.rewriting import (
    MOVES,
    UNFUSED,
    behind,
    live_blocks,
    replace_operands,
    wrap_results,
)

_MOVES = (*MOVES, "iota", "constant")
_OWN_LOOP = (*UNFUSED, "reduce", "reduce_window", "scatter")
_FREE = (*_MOVES, "reduce_precision")
# Storing an element and loading it again costs about as much as this many ops.
_MOST_WORK = 6
# Below this many elements, the call of another loop costs more than any repeated work.
_SMALLEST = 256
# XLA counts these as cheap, although it calls libm for each element.
_LIBM_CALLS = ("sine", "cosine", "tan")
# A fused broadcast recomputes its operand for each copy. From this many on, storing it pays.
_MANY_REPEATS = 16


def _repeated_rows(ops: list[Instruction]) -> set[Instruction]:
    """Rows that take two or more ops to compute, and are then broadcast along a major axis."""
    found = set()
    for op in ops:
        if op.name != "broadcast_in_dim" or op.results[0].volume < _SMALLEST * _MANY_REPEATS:
            continue
        row, spread = op.operands[0], op.results[0]
        is_row = spread.ndim - 1 in op.attributes["broadcast_dimensions"] and row.extent[-1] > 1
        if is_row and spread.volume >= _MANY_REPEATS * row.volume:
            last = behind(row, MOVES).op
            is_arithmetic = row.dtype.is_float and _is_fused(last)
            if is_arithmetic and any(_is_fused(behind(x, MOVES).op) for x in last.operands):
                found.add(last)
    return found


def _is_fused(op: Instruction) -> bool:
    return op.name not in (*_OWN_LOOP, *_MOVES, "argument") and len(op.results) == 1


def _costly_to_rematerialize(ops: list[Instruction]) -> set[Instruction]:
    """The ops whose fused loop would read two large arrays, or do a lot for each element."""
    inputs: dict[Instruction, set[Instruction]] = {}
    work: dict[Instruction, int] = {}
    for op in ops:
        if op.name not in _OWN_LOOP:
            large = {x.op for x in op.operands if 2 * x.volume > op.results[0].volume}
            large = {x for x in large if x.name != "broadcast_in_dim"}
            inputs[op] = set(list(set().union(*(inputs.get(x, {x}) for x in large)))[:2])
            before = sum(work.get(x, 0) for x in large)
            work[op] = min(before + (op.name not in _FREE), _MOST_WORK + 1)
    costly = {op for op in inputs if len(inputs[op]) > 1 or work[op] > _MOST_WORK}
    return {op for op in costly if op.name not in _MOVES and op.results[0].volume >= _SMALLEST}


def store_shared_values(block: Block) -> None:
    live = live_ops(block)
    ops = [op for op in block.ops if op in live]
    costly = _costly_to_rematerialize(ops)
    loops: dict[Instruction, set[object]] = {op: set() for op in ops}
    for value in block.results:
        loops.get(value.op, set()).add(value.op)
    stored = _repeated_rows(ops)
    for op in reversed(ops):
        if (op in costly or op.name in _LIBM_CALLS) and len(op.results) == 1 and len(loops[op]) > 1:
            stored.add(op)
        starts_loop = op in stored or op.name in _OWN_LOOP
        for operand in op.operands:
            if operand.op in loops:
                loops[operand.op].update({op} if starts_loop else loops[op])
    wrap_results(block, stored, lambda x: barrier(x)[0])


def isolate_convolutions(main: Block) -> None:
    """XLA may make a dot of a convolution. YNNPACK would fuse a ReLU into that, and drop NaN."""
    for block, ops in live_blocks(main):
        chosen = {op for op in ops if op.name == "convolution"}
        replace_operands(block, chosen, lambda op: [barrier(x)[0] for x in op.operands])
        wrap_results(block, chosen, lambda x: barrier(x)[0])
