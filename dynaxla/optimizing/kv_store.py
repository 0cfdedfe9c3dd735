"""Memory with room for a KV cache to grow, so that a step neither copies it nor changes its shape.

The caller's cache stays an ordinary `DynamicCache`, whose tensors are views of the filled rows.
Rows are only ever appended, so no view changes. If anyone replaces one, as beam search does, the
cache is moved to a new store.
"""

import math
import mmap
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

BATCHES = tuple(8 << power for power in range(14))
"""The capacities of a batch of more than one."""
_LENGTHS = tuple(1024 << power for power in range(14))


def lengths_for(positions: int | None) -> list[int]:
    """The capacities of the length. Some models have a table of only so many `positions`."""
    ends = [] if positions is None else [positions]
    return sorted({*_LENGTHS, *ends})


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The system gives them memory only when they are written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


def _batch_capacity(batch: int) -> int:
    return 1 if batch == 1 else next((size for size in BATCHES if size >= batch), batch)


def _apart(whole: torch.Tensor, batch: int) -> Iterator[torch.Tensor]:
    """Each item's first `batch` rows, in a storage of its own that has room for the others."""
    storage, size = whole.untyped_storage(), whole[0].nbytes
    for start in range(0, whole.nbytes, size):
        own, shape = storage[start : start + size], (batch, *whole.shape[2:])
        yield whole.new_empty(0).set_(own, 0, shape, whole.stride()[1:])


def with_spare_rows(tensor: torch.Tensor) -> torch.Tensor:
    """An equal tensor, whose batch can be padded without a copy."""
    if (capacity := _batch_capacity(len(tensor))) == len(tensor) or not tensor.numel():
        return tensor
    [roomy] = _apart(_zeros([1, capacity, *tensor.shape[1:]], tensor.dtype), len(tensor))
    return roomy.copy_(tensor)


def _tensors(layers: Sequence[Any]) -> list[torch.Tensor]:
    return [layer.keys for layer in layers] + [layer.values for layer in layers]


class Store:
    def __init__(self, layers: Sequence[Any], capacity: int) -> None:
        self.filled, self.capacity = layers[0].get_seq_length(), capacity
        self._is_inference = torch.is_inference_mode_enabled()
        self._wholes, self._views = [], list[torch.Tensor]()
        self.buffers: list[list[torch.Tensor]] = []
        """Of the keys and of the values: for each layer, [batch, heads, capacity, width]."""
        for given in ([layer.keys for layer in layers], [layer.values for layer in layers]):
            batch, heads, _, width = given[0].shape
            shape = len(layers), _batch_capacity(batch), heads, capacity, width
            whole = _zeros(shape, given[0].dtype)
            self._wholes.append(whole[:, :batch])
            self.buffers.append(list(_apart(whole, batch)))
            for buffer, tensor in zip(self.buffers[-1], given, strict=True):
                # A sliding window has dropped its first rows.
                buffer[:, :, self.filled - tensor.shape[2] : self.filled] = tensor

    def serves(self, layers: Sequence[Any], rows: int) -> bool:
        """Whether it holds what `layers` do, and has room for `rows` more."""
        return (
            self.filled + rows <= self.capacity
            and self._is_inference == torch.is_inference_mode_enabled()
            and len(self._views) == 2 * len(layers)
            and all(map(operator.is_, self._views, _tensors(layers)))
        )

    def append(self, layers: Sequence[Any], new: Sequence[torch.Tensor]) -> None:
        """`new` has the keys and the values, as [layers, batch, heads, rows, width]."""
        start, self.filled = self.filled, self.filled + new[0].shape[3]
        for whole, rows in zip(self._wholes, new, strict=True):
            whole[:, :, :, start : self.filled] = rows
        views = (whole.narrow(3, 0, self.filled).unbind() for whole in self._wholes)
        for layer, keys, values in zip(layers, *views, strict=True):
            if layer.is_sliding:
                layer.cumulative_length, first = self.filled, 1 - layer.sliding_window
                keys, values = keys[:, :, first:], values[:, :, first:]
            layer.keys, layer.values = keys, values
        self._views = _tensors(layers)
