"""Pass a tensor that a graph extends and returns, such as a growing KV cache, without padding it.

Padding an inner axis costs a copy on the way in and another on the way out. A flat buffer instead
holds the tensor's own elements first and all its padding at the end, so XLA's result is the
tensor, and the next call reads it in place. Only the copy that `cat` itself asks for is left.
"""

import torch

from dynaxla import targets
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import Plan, Var
from dynaxla.options import Options


def _has_whole_rows(var: Var) -> bool:
    type_ = var.tensor
    if len(type_.shape) < 2 or type_.strides is None or not sizes.same(type_.offset, 0):
        return False
    is_row_major = layout.is_dense(type_.shape, type_.strides, equal=sizes.same)
    is_ordered = list(type_.order) == sorted(type_.order) and not type_.dtype.is_complex
    return is_row_major and is_ordered and isinstance(type_.shape[-1], int) and type_.shape[-1] > 0


def flatten_transfers(plan: Plan, options: Options) -> None:
    for segment in plan.segments:
        if plan.target or not targets.named(segment.target).takes_flat_buffers:
            continue
        inputs, outputs = set(segment.inputs), set(segment.outputs)
        flat: list[Var] = []
        for node in segment.nodes:
            if node.op.function is torch.ops.aten.cat.default:
                pair = node.args[0][0], node.results[0]
                passes_through = pair[0] in inputs and pair[1] in outputs
                grows = passes_through and sizes.symbols_of(*pair[0].tensor.shape)
                if grows and all(map(_has_whole_rows, pair)):
                    flat += pair
        segment.flat = tuple(flat)
