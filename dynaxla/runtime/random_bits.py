"""In ATen, the very numbers that `lowering/random_bits.py` has XLA draw."""

from collections.abc import Sequence

import torch

from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.lowering.random_bits import MANTISSA_BITS


def _signed(word: int) -> int:
    """torch has no arithmetic on uint64, but int64's wraps around to the same bits."""
    return word - (1 << 64)


def _shift_right(words: torch.Tensor, count: int) -> torch.Tensor:
    return (words >> count).bitwise_and_((1 << 64 - count) - 1)


def _mix_(z: torch.Tensor) -> torch.Tensor:
    z.bitwise_xor_(_shift_right(z, 30)).mul_(_signed(0xBF58476D1CE4E5B9))
    z.bitwise_xor_(_shift_right(z, 27)).mul_(_signed(0x94D049BB133111EB))
    return z.bitwise_xor_(_shift_right(z, 31))


def uniform(
    seed: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    state = _mix_(torch.tensor(seed, dtype=torch.int64, device=device))
    indices = torch.arange(torch.Size(shape).numel(), device=device).view(shape)
    bits = _mix_(indices.mul_(_signed(0x9E3779B97F4A7C15)).add_(state))
    precision = MANTISSA_BITS[HLO_TYPES[dtype]]
    whole = _shift_right(bits, 64 - precision).to(torch.promote_types(dtype, torch.float32))
    return whole.mul_(2.0**-precision).to(dtype)
