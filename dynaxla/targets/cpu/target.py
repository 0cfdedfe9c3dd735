"""The CPU target."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from dynaxla import hlo
from dynaxla.compat.tensors import float32_precision
from dynaxla.hlo.graph import Block
from dynaxla.ir.plan import Node, Plan, TensorType
from dynaxla.ir.sizes import Shape
from dynaxla.kernels import library, tasks
from dynaxla.lowering.all_rules import import_modules
from dynaxla.settings import Settings
from dynaxla.targets.base import CostModel, Target
from dynaxla.targets.cpu import (
    convolution_epilogues,
    delegation,
    denormals,
    folding,
    fusion,
    kernel_gemm,
    narrow,
    product_epilogues,
    rules,
    scheduling,
    transposes,
    update_chains,
)

import_modules(rules)

_PACKED_TYPES = {torch.float32: hlo.f32, torch.bfloat16: hlo.bf16, torch.int8: hlo.i8}
_KERNEL_TYPES = (*_PACKED_TYPES, torch.float16)
# For each op: an operand, and those of its axes whose padding the kernel would not skip.
_IN_KERNELS = {
    "aten.mm": (1, slice(None)),
    "aten.addmm": (2, slice(None)),
    "aten._int_mm": (1, slice(None)),
    "aten.native_layer_norm": (0, slice(-1, None)),
    "aten._scaled_dot_product_flash_attention_for_cpu": (0, slice(-1, None)),
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": (0, slice(-1, None)),
}
_YNNPACK_FUSION = "xla_cpu_experimental_ynn_fusion_type"
_FLAGS: dict[str, Any] = {
    # YNNPACK's fused reductions drop NaN, and Eigen's convolutions are faster than its own. The
    # barriers in products.py decide which ops it may fuse into a dot.
    _YNNPACK_FUSION: "LIBRARY_FUSION_TYPE_DOT",
    "xla_cpu_enable_fast_min_max": False,
    # The first would remove our barriers before fusion; the second splits reductions into
    # windows that do not vectorize. Our form of `reduce` splits the long ones itself.
    # The third forgets that a loop must read a buffer before a later op overwrites it,
    # and fails to compile a small loop that holds a barrier.
    "xla_disable_hlo_passes": (
        "cse_barrier_expander,tree_reduction_rewriter,small-while-loop-hoisting"
    ),
    # The default order computes all that it can early, which more than doubled the temporaries.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Otherwise a cache that is updated and then read is copied twice.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # Generates the code of an executable on two threads.
    "xla_cpu_parallel_codegen_split_count": 2,
}


class CPU(Target):
    name = rules = "cpu"
    needs_shape_corrections = True
    # A modest processor with a few cores.
    cost_model = CostModel(flops=100e9, weight_bytes=10e9, activation_bytes=30e9)
    hlo_passes: Sequence[Callable[[Block], None]] = (
        convolution_epilogues.fuse,
        product_epilogues.fuse,
        *Target.hlo_passes,
        denormals.hide_constants,
        denormals.extend_functions,
        folding.keep_heavy_constants,
        fusion.store_shared_values,
        narrow.move_as_integers,
        update_chains.run_in_place,
        transposes.isolate_transposes,
        scheduling.finish_leaves_early,
        fusion.isolate_convolutions,
    )
    # JAX leaves it to XLA to split a long sum, and writes a maximum that must keep its NaN.
    foreign_flags: ClassVar[dict[str, Any]] = {
        "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
        _YNNPACK_FUSION: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    }
    takes_flat_buffers = has_float_mode = True

    def flags(self, settings: Settings) -> dict[str, Any]:
        # This flag only tells LLVM whether the threads flush denormals. It sets no mode.
        return super().flags(settings) | _FLAGS | {"xla_cpu_ftz": settings.flushes_denormals}

    def flags_for(self, module: hlo.Module, flags: dict[str, Any]) -> dict[str, Any]:
        """Have YNNPACK take each dot by itself if one is bfloat16 or int8, or XLA would widen it.

        YNNPACK then fuses no conversion into a dot, so other modules keep the default.
        """
        dot_types = {op.operands[0].dtype for op in module.ops if op.name == "dot_general"}
        if flags[_YNNPACK_FUSION] == _FLAGS[_YNNPACK_FUSION] and dot_types & {hlo.bf16, hlo.i8}:
            return flags | {_YNNPACK_FUSION: self.foreign_flags[_YNNPACK_FUSION]}
        return flags

    def precisions(self) -> tuple[str, str]:
        return float32_precision("mkldnn", "matmul"), float32_precision("mkldnn", "conv")

    def is_faster_in_aten(self, node: Node, plan: Plan) -> bool:
        return delegation.is_faster_in_aten(node, plan)

    def skips_padding(self, node: Node, settings: Settings) -> bool:
        if not settings.kernels or not library.best_tile() or node.op.packet not in _IN_KERNELS:
            return False
        operand, axes = _IN_KERNELS[node.op.packet]
        type_ = node.args[operand].tensor
        return type_.dtype in _KERNEL_TYPES and all(isinstance(n, int) for n in type_.shape[axes])

    def panel_shape(self, rows: int, matrix: TensorType) -> tuple[int, int] | None:
        length, columns = map(int, matrix.shape)
        dtype = _PACKED_TYPES.get(matrix.dtype)
        # Such a product would round the panels to bfloat16 on every call.
        if not dtype or (dtype is hlo.f32 and self.precisions()[0] == "bf16"):
            return None
        return kernel_gemm.panel_shape(tasks.Shape(1, rows, columns, length), dtype)

    def kernel_order(self, shape: Shape) -> tuple[int, ...]:
        return (*range(2, len(shape)), 1, 0)
