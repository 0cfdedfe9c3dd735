"""What is known of PJRT platforms on which torch keeps no tensors."""

from typing import Any

import torch

from dynaxla.compat.tensors import float32_precision
from dynaxla.compat.xla import AS_TUPLE
from dynaxla.errors import require
from dynaxla.ir.plan import Node, TensorType
from dynaxla.targets.base import CostModel, Target

# JAX passes more as one tuple.
_MOST_TPU_ARGUMENTS = 2000


class Plugin(Target):
    """Any accelerator. It is assumed to lack double precision, as a TPU does."""

    # From the data sheet of a TPU v5e, where a float32 product takes six passes.
    cost_model = CostModel(flops=30e12, weight_bytes=0.8e12, activation_bytes=0.8e12)

    def __init__(self, platform: str) -> None:
        # No rule is its own, but a JAX function is lowered for it.
        self.name = self.rules = platform

    def flags_for_arguments(self, count: int) -> dict[str, Any]:
        return {AS_TUPLE: True} if self.name == "tpu" and count > _MOST_TPU_ARGUMENTS else {}

    def precisions(self) -> tuple[str, str]:
        """Its default is bfloat16, which is coarser than the TF32 that "high" allows."""
        asked = float32_precision("mkldnn", "matmul"), float32_precision("mkldnn", "conv")
        matmul, convolution = ("bf16" if precision == "bf16" else "ieee" for precision in asked)
        return matmul, convolution

    def require_types(self, node: Node) -> None:
        for var in (*node.reads(), *node.results):
            if isinstance(type_ := var.type, TensorType):
                # A Python float that changes is such a scalar, and XLA emulates those.
                is_number = type_.dtype is torch.float64 and not type_.shape
                lacks = type_.dtype in (torch.float64, torch.complex128) and not is_number
                require(not lacks, f"{self.name} has no {type_.dtype}")
        super().require_types(node)
