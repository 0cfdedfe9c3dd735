"""Give convolutions the forms that cuDNN runs well."""

from dynaxla import hlo
from dynaxla.hlo.graph import Block, Instruction, Value
from dynaxla.hlo.rewriting import live_blocks


def keep_narrow(main: Block) -> None:
    """Have a half-precision convolution return half precision, as it does in eager.

    For a float32 result XLA widens the operands, and the tensor cores stay idle. cuDNN
    accumulates in float32 either way.
    """
    for block, ops in list(live_blocks(main)):
        for op in ops:
            narrow = op.operands[0].dtype if op.name == "convolution" else None
            if narrow in (hlo.bf16, hlo.f16) and op.results[0].dtype is not narrow:
                inner = Instruction(op.name, op.operands, op.attributes, location=op.location)
                inner.results = [Value(inner, 0, op.results[0].shape, narrow)]
                block.ops.insert(block.ops.index(op), inner)
                op.name, op.operands, op.attributes = "convert", inner.results, {}
