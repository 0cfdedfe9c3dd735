"""Give convolutions the forms that cuDNN runs well."""

from dynaxla import hlo
from dynaxla.hlo.graph import Block, Instruction, Value
from dynaxla.hlo.rewriting import again, live_blocks, rebuild


def _widens(op: Instruction) -> bool:
    return op.name == "convolution" and op.operands[0].dtype in (hlo.bf16, hlo.f16)


def _narrow(op: Instruction) -> Value:
    return hlo.widen(again(op, op.operands, op.operands[0].dtype))


def keep_narrow(main: Block) -> None:
    """Have a half-precision convolution return half precision, as it does in eager.

    For a float32 result XLA widens the operands, and the tensor cores stay idle. cuDNN
    accumulates in float32 either way.
    """
    for block, ops in live_blocks(main):
        rebuild(block, set(filter(_widens, ops)), _narrow)
