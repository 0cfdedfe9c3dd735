"""Keep XLA's SPMD partitioner from giving one op's padding to another.

To pad a split axis, the partitioner exchanges halos and fills the edges. It caches that by operand
and window, and forgets the fill value. So of two ops that pad one array alike, such as an average
and a maximum pool, the second would get the first one's padding. Behind a barrier, an op has an
operand of its own. The fill value passes through it too, or XLA could merge the barriers.
"""

import dataclasses

from dynaxla import hlo
from dynaxla.compat import stablehlo
from dynaxla.hlo.graph import Instruction, Value
from dynaxla.hlo.rewriting import UNFUSED, live_blocks, replace_operands

_PADDING = ("pad", "reduce_window", "select_and_scatter")
# XLA's simplifier makes a pad of these if an operand is one number repeated. On a GPU or a TPU it
# runs before the partitioner.
_MAY_BECOME_PADS = ("concatenate", "dynamic_update_slice")


def _uniform(ops: list[Instruction]) -> set[Instruction]:
    """The ops that are computed from single numbers alone."""
    found: set[Instruction] = set()
    for op in ops:
        is_fused = op.operands and op.name not in UNFUSED
        if is_fused and all(x.op in found or x.volume == 1 for x in op.operands):
            found.add(op)
    return found


def _isolate_in(block: hlo.Block, ops: list[Instruction]) -> None:
    uniform = _uniform(ops)

    def isolated(op: Instruction) -> list[Value]:
        if op.name in _PADDING:
            return hlo.barrier(*op.operands)
        return [hlo.barrier(x)[0] if x.ndim and x.op in uniform else x for x in op.operands]

    replace_operands(block, {op for op in ops if op.name in _PADDING + _MAY_BECOME_PADS}, isolated)
    for op in ops:
        if (callee := op.callee) and isinstance(callee.body, str):
            body = stablehlo.with_barriers_before(_PADDING, callee.body)
            op.attributes = {**op.attributes, "callee": dataclasses.replace(callee, body=body)}


def isolate_paddings(main: hlo.Block) -> None:
    for block, ops in live_blocks(main):
        _isolate_in(block, ops)
