"""jaxlib's LAPACK kernels, and the conventions of torch's own."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

KERNEL_PREFIX = "lapack_"


@functools.cache
def initialize() -> None:
    """Until this has run, a call of a kernel crashes. It loads SciPy, so it waits for a need."""
    from jaxlib import lapack

    lapack._lapack.initialize()


@functools.cache
def factors_transpose(op: Any, operands: int) -> bool:
    """Whether `op` factors the transpose of a contiguous real matrix, which spares it a copy.

    Its gradient formula assumes the same, and versions of torch differ.
    """
    with _disable_current_modes(), torch.autocast("cpu", enabled=False):
        matrix = torch.tensor([[4.0, 1.0], [2.0, 4.0]], dtype=torch.float64, device="cpu")
        factors = next(r for r in op(*[matrix] * operands)[1:] if r.ndim == 2)
        return factors[0, 1].item() == 2
