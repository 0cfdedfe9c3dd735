"""Realign parameters once, so that XLA need not copy them on every call.

XLA copies any buffer that is not aligned, and weights mapped from a safetensors file rarely are.
The memory is swapped under the storage, so ties and views follow it. Memory stays where it is if
anything else may hold its address, because writes from there must still be seen.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from dynaxla.compat.holders import Holders
from dynaxla.compat.tensors import address_of, can_replace_memory, has_memory, replace_memory

_lock = threading.Lock()


def _private_file_mappings() -> list[tuple[int, int]]:
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    fields = [line.split(maxsplit=5) for line in lines]
    spans = [f[0].split("-") for f in fields if f[1].endswith("p") and f[4] != "0"]
    return [(int(start, 16), int(end, 16)) for start, end in spans]


def realign(tensors: Iterable[torch.Tensor], alignment: int) -> None:
    mappings, holders = functools.cache(_private_file_mappings), Holders()
    with _lock:
        for tensor in tensors:
            if has_memory(tensor) and address_of(tensor) % alignment and can_replace_memory(tensor):
                _move(tensor, alignment, mappings, holders)


def take_over(tensors: Iterable[torch.Tensor], holders: Holders) -> None:
    """Move what is privately mapped from a file into memory of torch's own."""
    mappings = functools.cache(_private_file_mappings)
    with _lock:
        for tensor in tensors:
            is_mapped = any(low <= address_of(tensor) < high for low, high in mappings())
            if is_mapped and can_replace_memory(tensor):
                _move(tensor, 1, mappings, holders)


def _move(
    tensor: torch.Tensor,
    alignment: int,
    mappings: Callable[[], list[tuple[int, int]]],
    holders: Holders,
) -> None:
    storage, offset = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    start, size, shift = address_of(tensor) - offset, storage.nbytes(), -offset % alignment
    # Aligning one of several tensors in a flat buffer would only misalign another.
    if storage.is_shared() or (shift and 2 * tensor.nbytes <= size):
        return
    # Other memory is borrowed, from NumPy for one.
    is_ours = storage.resizable() or any(low <= start < high for low, high in mappings())
    if is_ours and holders.are_all_tensors(tensor):
        fresh = torch.UntypedStorage(size + shift)
        fresh = fresh[shift:] if shift else fresh
        fresh.copy_(storage)
        replace_memory(tensor, fresh)
