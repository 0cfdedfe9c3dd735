"""Give each large transpose a loop of its own.

XLA:CPU moves a lone transpose tile by tile. Fused with a reshape or a broadcast, it reads one
element from each cache line, which takes three to six times as long.
"""

import math
from collections import defaultdict

from dynaxla import hlo
from dynaxla.hlo import Value, static
from dynaxla.hlo.graph import Instruction
from dynaxla.hlo.rewriting import UNFUSED, behind, live_blocks, rebuild
from dynaxla.lowering.storing import stored

# A smaller tensor stays in the first-level cache, where the order of reading does not matter.
_FEWEST_ELEMENTS = 8192
# These read only a part of their operand, or take it in any layout.
_NEED_NO_COPY = (
    *("slice", "dynamic_slice", "gather", "scatter", "dynamic_update_slice"),
    *("dot_general", "reduce", "while", "custom_call"),
)
_SOURCES = ("broadcast_in_dim", "iota", "constant")


def _unreshaped(x: Value) -> Value:
    return behind(x, ["reshape"])


def _runs(op: Instruction) -> list[list[int]]:
    """The operand's axes longer than one, in the result's order, grouped if they stay adjacent."""
    long = [axis for axis, length in enumerate(op.operands[0].extent) if length > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in op.attributes["permutation"] if axis in long):
        if runs and long.index(runs[-1][-1]) + 1 == long.index(axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _read_stride(op: Instruction) -> int:
    """How far apart the result's neighbours are in the operand."""
    return math.prod(op.operands[0].extent[_runs(op)[-1][-1] + 1 :])


def _write_stride(op: Instruction) -> int:
    """How far apart the operand's neighbours are in the result."""
    minor = max(map(max, _runs(op)))
    return math.prod(op.results[0].extent[op.attributes["permutation"].index(minor) + 1 :])


def _is_strided(op: Instruction) -> bool:
    if op.name != "transpose" or op.results[0].volume < _FEWEST_ELEMENTS:
        return False
    # XLA has no tiled transpose for unsigned or complex elements.
    return op.results[0].dtype.kind not in ("unsigned", "complex") and _read_stride(op) > 1


def _generated(ops: list[Instruction]) -> set[Instruction]:
    """The ops computed from broadcasts, iotas and constants alone: they need no transposing."""
    found: set[Instruction] = set()
    for op in ops:
        is_fused = op.name not in UNFUSED and not op.regions
        if op.name in _SOURCES or (is_fused and all(x.op in found for x in op.operands)):
            found.add(op)
    return found


def _in_own_loop(op: Instruction) -> Value:
    x, runs = op.operands[0].buffer, _runs(op)
    in_order = sorted(runs)
    merged = [math.prod(x.extent[axis] for axis in run) for run in in_order]
    [source] = hlo.barrier(static.reshape(stored(x), merged))
    transposed = hlo.transpose(source, [in_order.index(run) for run in runs])
    # Left to choose the layout, XLA would only relabel the axes here, and move the elements later.
    [moved] = hlo.barrier(hlo.row_major(transposed))
    return static.reshape(moved, op.results[0].extent)


def isolate_transposes(main: hlo.Block) -> None:
    for block, ops in live_blocks(main):
        readers = defaultdict(set)
        for op in (op for op in ops if op.name != "reshape"):
            for x in op.operands:
                readers[_unreshaped(x).op].add(op.name)
        for x in block.results:
            readers[_unreshaped(x).op].add("return")
        strided = {op for op in ops if _is_strided(op)} - _generated(ops)
        chosen = {op for op in strided if readers[op].difference(_NEED_NO_COPY)}
        for second in strided:
            first = _unreshaped(second.operands[0]).op
            if first in strided and _write_stride(first) == _read_stride(second):
                # The second restores the minor axis, so one loop does both well.
                chosen -= {second, first} if readers[first] == {"transpose"} else set()
        rebuild(block, chosen, _in_own_loop)
