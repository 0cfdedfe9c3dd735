"""Keep NaN in a maximum or a minimum over a split axis.

The partitioner ends one with an all-reduce, which drops NaN. On integer keys it has none to drop.
"""

from dynaxla import hlo
from dynaxla.hlo import reductions
from dynaxla.hlo.graph import Instruction, Value, emit
from dynaxla.hlo.rewriting import live_blocks, rebuild


def _combiner(op: Instruction) -> hlo.Combiner | None:
    if op.name not in ("reduce", "scatter") or len(op.results) > 1:
        return None
    [combined] = op.regions[0].results
    name = combined.op.name
    return name if combined.dtype.is_float and name in ("maximum", "minimum") else None  # type: ignore[return-value]


def _on_keys(op: Instruction) -> Value:
    combiner, [result] = _combiner(op), op.results
    assert combiner
    operands = [
        reductions.to_keys(hlo.widen(x.buffer), combiner) if x.dtype.is_float else x
        for x in op.operands
    ]
    dtype = operands[0].dtype
    body = reductions.combiner_region(combiner, dtype)
    keys = emit(op.name, operands, result.extent, dtype, op.attributes, [body])
    return hlo.convert(reductions.from_keys(keys), result.dtype)


def compare_as_integers(main: hlo.Block) -> None:
    for block, ops in live_blocks(main):
        rebuild(block, set(filter(_combiner, ops)), _on_keys)
