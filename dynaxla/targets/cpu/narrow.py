"""Keep narrow floats narrow until they are computed with.

XLA:CPU converts bfloat16 and float16 to float32 and back around every op, even a slice or a select,
so such ops are given the bits as integers. And where a model widens a weight, a product is faster
if it reads the narrow original.
"""

from dynaxla import hlo
from dynaxla.hlo import DType, Value
from dynaxla.hlo.graph import Instruction, region
from dynaxla.hlo.rewriting import MOVES, again, live_blocks, rebuild

# Which operands hold the elements that these ops move.
_DATA = {
    **dict.fromkeys((*MOVES, "gather"), slice(0, 1)),
    **dict.fromkeys(("pad", "dynamic_update_slice"), slice(0, 2)),
    "scatter": slice(0, 3, 2),
    "select": slice(1, 3),
    "concatenate": slice(None),
}
_HALVES = (hlo.bf16, hlo.f16)


def _is_lossless(source: DType, result: DType) -> bool:
    if not result.is_float or source.kind == "bool":
        return False
    if source.is_integer:
        return source.bits == 8 and result.bits >= 16
    return source.bits < 32 <= result.bits


def _is_widening(x: Value) -> bool:
    return x.op.name == "convert" and _is_lossless(x.op.operands[0].dtype, x.dtype)


def as_stored(x: Value) -> Value:
    """The values of `x`, in the narrowest dtype that they have had."""
    if x.op.name in ("reshape", "transpose"):
        source = as_stored(x.op.operands[0])
        if source.dtype is not x.dtype:
            return again(x.op, [source], source.dtype).labelled(x.shape)
    if _is_widening(x):
        return as_stored(x.op.operands[0].labelled(x.shape))
    if x.op.name == "convert" and _is_widening(wide := x.op.operands[0]):
        # torch's casts to a narrow float go through float32.
        source = as_stored(wide)
        if source.dtype is x.dtype or _is_lossless(source.dtype, x.dtype):
            return source.labelled(x.shape)
    return x


def _on_bits(op: Instruction) -> Value:
    def bits(x: Value) -> Value:
        is_cast = x.op.name == "bitcast_convert" and x.op.operands[0].dtype is hlo.i16
        return x.op.operands[0].buffer if is_cast else hlo.bitcast(x.buffer, hlo.i16)

    operands, data = list(op.operands), _DATA[op.name]
    operands[data] = map(bits, operands[data])
    if op.name == "scatter":
        op.regions = [region([((), hlo.i16)] * 2, lambda old, new: new)]
    return hlo.bitcast(again(op, operands, hlo.i16), op.results[0].dtype)


def _combines(op: Instruction) -> bool:
    return op.name == "scatter" and bool(op.bodies[0].ops)


def move_as_integers(main: hlo.Block) -> None:
    for block, ops in live_blocks(main):
        moves = {op for op in ops if op.name in _DATA and op.results[0].dtype in _HALVES}
        # A reshape moves nothing, and must not stand between a weight and its dot.
        moves = {op for op in moves if op.name != "reshape" and not _combines(op)}
        rebuild(block, moves, _on_bits)
