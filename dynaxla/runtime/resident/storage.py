"""A storage is one buffer, and a view is only metadata. A write gives the storage a new buffer."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dynaxla import events, locks
from dynaxla.compat import pjrt, private_use, xla
from dynaxla.devices import forks
from dynaxla.devices.resident import ResidentDevice
from dynaxla.ir import layout

lock = locks.reentrant()
"""Held from looking at any storage until the launch that may consume its buffer."""

# Nothing is mapped there, so code that takes one of these addresses for memory cannot harm any.
_FIRST_ADDRESS, _ADDRESSES = 1 << 60, 1 << 62
_ALIGNMENT = 512
_CHECKED_BYTES = 16 << 20

_used = 0
_live: weakref.WeakSet["Storage"] = weakref.WeakSet()


class Held(NamedTuple):
    """The buffer is the storage's elements as a row-major array of `shape`, padded to `extent`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extent: tuple[int, ...]

    @staticmethod
    def exactly(dtype: torch.dtype, shape: Sequence[int]) -> "Held":
        return Held(dtype, tuple(shape), tuple(shape))


class Storage:
    """What stands behind one of torch's. Without a buffer or a host copy it is blank."""

    buffer: xla.Buffer = None
    split: pjrt.Sharding = ()
    """Of the buffer's axes. For a blank one, how it is to be split."""
    on_host: torch.Tensor | None = None
    """Its bytes, while they are known here."""
    lineage = ""
    """A digest of what this process has put there, and has not yet compared with the others'."""
    slot: int | None = None
    """Its number in the batch that is being collected."""
    address = 0
    is_pending = False
    """That batch writes it."""

    def __init__(self, owner: ResidentDevice, held: Held) -> None:
        self.owner, self.held = owner, held
        self.nbytes = math.prod(held.shape) * held.dtype.itemsize
        self._in_torch: Callable[[], torch.UntypedStorage | None] = type(None)

    def in_torch(self) -> torch.UntypedStorage:
        """It keeps this alive."""
        global _used
        if (found := self._in_torch()) is not None:
            return found
        # Libraries tell tied weights from others by their addresses.
        with lock:
            room = self.nbytes + _ALIGNMENT - self.nbytes % _ALIGNMENT
            self.address, _used = _FIRST_ADDRESS + _used, (_used + room) % _ADDRESSES
        made: Any = private_use.new_storage(self.address, self.owner.place, self.nbytes)
        # Its own methods would ask an allocator, and there is none.
        vars(made).update(resident=self, clone=self._clone, new=self.new)
        self._in_torch = weakref.ref(made)
        return made

    @property
    def is_blank(self) -> bool:
        return self.buffer is None and self.on_host is None and not self.is_pending

    def take(self, buffer: xla.Buffer) -> None:
        if self.owner.handle.axes:
            if (split := pjrt.sharding_of(buffer)) is None:
                buffer = pjrt.replicated(buffer, self.owner.handle)
            self.split = split or ()
        self.buffer, self.on_host = buffer, None

    def bytes_per_device(self) -> int:
        mesh = dict(self.owner.handle.axes)
        parts = math.prod(mesh[name] for names in self.split for name in names)
        return math.prod(self.held.extent) * self.held.dtype.itemsize // parts

    def view(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> torch.Tensor:
        return private_use.tensor_on(self.in_torch(), dtype, shape, strides, offset)

    def whole(self) -> torch.Tensor:
        dtype, shape, _ = self.held
        return self.view(dtype, shape, layout.dense_strides(shape))

    def _clone(self) -> torch.UntypedStorage:
        return self.whole().clone().untyped_storage()

    def new(self) -> torch.UntypedStorage:
        return allocate(self.owner, Held.exactly(torch.uint8, [0])).in_torch()


def storage_of(tensor: torch.Tensor) -> Storage:
    in_torch: Any = tensor.untyped_storage()
    try:
        return in_torch.resident
    except AttributeError:
        # `pickle` reaches the bytes through a second storage at the same address.
        facts = in_torch.data_ptr(), in_torch.nbytes()
        for storage in _storages():
            if (storage.address, storage.nbytes) == facts:
                return storage
        raise RuntimeError(f"a storage on {tensor.device} cannot be made from an address") from None


def _storages() -> list[Storage]:
    with lock:
        return list(_live)


def held_bytes() -> int:
    """On all this process's devices."""
    real = (each for each in _storages() if each.owner.has_values)
    return sum(each.bytes_per_device() * len(each.owner.handle.local) for each in real)


def buffer_bytes(owner: ResidentDevice) -> int:
    """On one of its devices, without the storages that are yet to be filled."""
    own = (each for each in _storages() if each.owner is owner and each.buffer is not None)
    return sum(each.bytes_per_device() for each in own)


def wait_for_all() -> None:
    for storage in _storages():
        if storage.buffer is not None and storage.owner.has_values:
            storage.buffer.block_until_ready()


def _require_room(owner: ResidentDevice, size: int) -> None:
    """A blank storage has no buffer yet, but on CUDA this is when running out would show."""
    held = sum(each.bytes_per_device() for each in _storages() if each.owner is owner)
    held *= len(owner.handle.local)
    if held + size * len(owner.handle.local) / len(owner.handle.devices) > owner.capacity:
        raise torch.OutOfMemoryError(
            f"{owner.place} is out of memory. Tried to allocate {size / 2**30:,.2f} GiB; tensors "
            f"hold {held / 2**30:,.2f} GiB of its {owner.capacity / 2**30:,.2f} GiB"
        )


def allocate(owner: ResidentDevice, held: Held, is_checked: bool = True) -> Storage:
    storage = Storage(owner, held)
    if storage.nbytes >= _CHECKED_BYTES and is_checked:
        _require_room(owner, storage.nbytes)
    # The engine made its threads at the first backward pass, perhaps before there was a device.
    if private_use.is_backward_threaded():
        private_use.set_backward_threaded(False)
    with lock:
        _live.add(storage)
    return storage


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """Of the axes, major first, if the elements have neither gaps nor overlaps."""
    order = layout.physical_order(shape, strides)
    return order if layout.is_dense(shape, strides, order) else None


def blank(
    owner: ResidentDevice,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> torch.Tensor:
    order, span = dense_order(shape, strides), span_of(shape, strides)
    stored = (
        [span and offset + span] if order is None or offset else [shape[axis] for axis in order]
    )
    storage = allocate(owner, Held.exactly(dtype, stored))
    return storage.view(dtype, shape, strides, offset)


def whole_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Its `dense_order`, if it is all of its storage."""
    fills = tensor.nbytes == storage_of(tensor).nbytes and not tensor.storage_offset()
    return dense_order(tensor.shape, tensor.stride()) if fills else None


def sharding_of(tensor: torch.Tensor) -> pjrt.Sharding:
    """By the tensor's own axes. An axis is known by its length times its stride."""
    storage = storage_of(tensor)
    if not storage.split:
        return ()
    shape = storage.held.shape
    axes = zip(shape, layout.dense_strides(shape), storage.split, strict=False)
    spans = {n * stride: names for n, stride, names in axes if names and n > 1}
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return pjrt.trimmed(spans.pop(n * stride, ()) if n > 1 else () for n, stride in pairs)


events.gauges["device_bytes"] = held_bytes
forks.keep_alive.append(lambda: [storage.buffer for storage in _live])
