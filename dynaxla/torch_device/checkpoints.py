"""Have ``torch.distributed.checkpoint`` save and load a split tensor part by part.

It asks every tensor whether it has three methods. Plain tensors cannot have methods of their own,
so `torch.Tensor` gets them as attributes that only a tensor with a split storage has.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dynaxla.compat import pjrt
from dynaxla.devices.remote import sliced
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Storage, storage_of
from dynaxla.torch_device.host import is_ours


def _boxes(tensor: torch.Tensor) -> list[pjrt.Box]:
    """This process's parts, by the tensor's own axes. Empty unless it is a whole, split buffer."""
    storage = storage_of(tensor) if type(tensor) in _PLAIN and is_ours(tensor) else None
    if not isinstance(storage, Storage) or not storage.split:
        return []
    _, shape, extent = storage.held
    order = storages.whole_order(tensor)
    if order is None or shape != tuple(tensor.shape[axis] for axis in order):
        if storage.owner.hosts:
            raise RuntimeError("a view of a split tensor cannot be in a checkpoint; save its clone")
        return []
    stored = storage.owner.placement(storage.split).boxes(extent)
    true = (tuple(range(s.start, min(s.stop, n)) for s, n in zip(box, shape)) for box in stored)  # noqa: B905
    boxes = (tuple(box[order.index(axis)] for axis in range(tensor.ndim)) for box in true)
    return [box for box in dict.fromkeys(boxes) if all(box)]


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _chunks(tensor: torch.Tensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    corners = (
        (torch.Size(s.start for s in box), torch.Size(map(len, box))) for box in _boxes(tensor)
    )
    return [ChunkStorageMetadata(*corner) for corner in corners]


def _write_items(tensor: torch.Tensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(tensor.dtype, requires_grad=tensor.requires_grad)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(tensor)
    ]


def _part(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    """A view. Copying to or from it touches only this process's devices."""
    [box] = [b for b in _boxes(tensor) if [span.start for span in b] == list(index.offset)]
    return sliced(tensor.detach(), box)


def _only_if_split(method: Callable[..., Any]) -> property:
    def bound(tensor: torch.Tensor) -> Callable[..., Any]:
        if not _boxes(tensor):
            raise AttributeError(method.__name__)
        return functools.partial(method, tensor)

    return property(bound)


@functools.cache
def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "__create_write_items__": _write_items,
        "__create_chunk_list__": _chunks,
        "__get_tensor_shard__": _part,
    }
    for name, method in methods.items():
        setattr(torch.Tensor, name, _only_if_split(method))
