"""The CUDA target. What it emits is compiled for an H100 by ``make check-cuda``; none has run."""

import dataclasses
import functools
from typing import Any

import torch

from dynaxla.compat import cuda_plugin
from dynaxla.compat.pjrt import Axes
from dynaxla.compat.tensors import float32_precision
from dynaxla.errors import require
from dynaxla.lowering.all_rules import import_modules
from dynaxla.settings import Settings
from dynaxla.targets.base import CostModel, Memory, Target, Unguarded
from dynaxla.targets.cuda import convolutions, h100, rules

import_modules(rules)

_AMPERE = (8, 0)
_FLAGS: dict[str, Any] = {
    # This pass would remove the reduce_precision of `hlo.fence`.
    "xla_disable_hlo_passes": "remove-no-op-reduce-precision-algebraic-simplifier",
    # Otherwise a float32 quotient is off by up to two ulps, and floor(41 / 41) may be 0.
    "xla_backend_extra_options": "-nvptx-prec-divf32=2",
    "xla_gpu_enable_fast_min_max": False,
}
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_exclude_nondeterministic_ops": True}


@functools.cache
def _has_fused_attention() -> bool:
    """Where torch sees no GPU, a recent one is assumed."""
    indices = range(torch.cuda.device_count())
    return all(torch.cuda.get_device_capability(index) >= _AMPERE for index in indices)


class CUDA(Target):
    name = rules = "cuda"
    # From the data sheets of data-center cards, in float32.
    cost_model = CostModel(flops=30e12, weight_bytes=1.5e12, activation_bytes=1.5e12)
    hlo_passes = (*Target.hlo_passes, convolutions.keep_narrow)

    def flags(self, settings: Settings) -> dict[str, Any]:
        return super().flags(settings) | _FLAGS | (_DETERMINISTIC if settings.deterministic else {})

    def precisions(self) -> tuple[str, str]:
        return float32_precision("cuda", "matmul"), float32_precision("cuda", "conv")

    def settings(self, traced: Settings, unguarded: Unguarded) -> Settings:
        # cuDNN's backward pass adds in no fixed order.
        fused = _has_fused_attention() and not traced.deterministic
        return dataclasses.replace(super().settings(traced, unguarded), fused_attention=fused)

    def memory_without_hardware(self, text: str, settings: Settings, mesh: Axes = ()) -> Memory:
        advice = "they need JAX's CUDA plugin, though no GPU: pip install 'jax[cuda13]'"
        require(cuda_plugin.installed(), advice)
        found = h100.compile_module(text, self.flags(settings), mesh).get_compiled_memory_stats()
        sizes = found.argument_size_in_bytes, found.output_size_in_bytes, found.temp_size_in_bytes
        return Memory(h100.NAME, h100.MEMORY_BYTES, *sizes)
