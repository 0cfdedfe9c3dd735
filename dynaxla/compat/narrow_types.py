"""How the installed torch treats narrow types, which differs by version and by CPU."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes


@functools.cache
def e4m3fn_saturates() -> bool:
    """Whether a number beyond float8_e4m3fn becomes its largest, as in newer torch, or NaN."""
    with _disable_current_modes():
        large = torch.tensor(1e4, dtype=torch.float32, device="cpu")
        return not large.to(torch.float8_e4m3fn).float().isnan()


@functools.cache
def int4_packing() -> tuple[int, bool]:
    """The outputs in a block of packed int4 weights, and whether a byte holds two neighbours.

    Otherwise it holds one output from each half of the block. Both follow the CPU's vector width.
    """
    with _disable_current_modes():
        probe = torch.full((256, 2), 15, dtype=torch.int32, device="cpu")
        probe[:, 0] = torch.arange(256, device="cpu") % 2
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(probe, 1).flatten().tolist()
    return 2 * packed.index(0xFF), packed[0] == 0x10


@functools.cache
def e8m0fnu_rounds_denormals_to_nearest() -> bool:
    """Older versions of torch round all that is above 2**-127 up to 2**-126."""
    with _disable_current_modes():
        just_above = torch.tensor(0x400001, dtype=torch.int32, device="cpu").view(torch.float32)
        return not just_above.to(torch.float8_e8m0fnu).view(torch.uint8)
