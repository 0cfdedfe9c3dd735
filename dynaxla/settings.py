"""All of torch's global state that lowering may read, as one record that is part of each key.

A test keeps every other read of such state out of the code that emits StableHLO.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    default_dtype: torch.dtype = torch.float32
    deterministic: bool = False
    fills_uninitialized: bool = False
    """`torch.empty` holds NaN, or the highest integer."""
    matmul_precision: str = "ieee"
    """To what a float32 product may round its operands: ieee (not at all), tf32 or bf16."""
    convolution_precision: str = "ieee"
    flushes_denormals: bool = False
    """As after `torch.set_flush_denormal(True)` in the calling thread."""
    cpu_capability: str = torch.backends.cpu.get_cpu_capability()
    """Fixed for a process, as by ATEN_CPU_CAPABILITY. It decides how torch packs int4 weights."""
    fused_attention: bool = False
    """The target has a fused attention kernel, such as cuDNN's, and may use it."""
    kernels: bool = False
    """The module may call machine code of ours, which only a process with dynaxla has."""

    @staticmethod
    def traced(kernels: bool = False) -> "Settings":
        """What Dynamo guards, and so holds for a graph's life. Its target adds the rest."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        return Settings(torch.get_default_dtype(), deterministic, kernels=kernels)

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())
