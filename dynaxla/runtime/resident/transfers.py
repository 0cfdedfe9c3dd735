"""Move a resident tensor's values: from and to the host, and into another layout."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from dynaxla import events
from dynaxla.compat import pjrt, private_use, xla
from dynaxla.devices.remote import memory_of, sliced
from dynaxla.ir import layout
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.runtime.resident import batches, checks, steps
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.steps import Access, Step
from dynaxla.runtime.resident.storage import Held, Storage, storage_of
from dynaxla.runtime.resident.windows import Window, window_in, window_of
from dynaxla.targets import HOST

# A smaller upload keeps its bytes on the host too, until it is written: see `spread`.
_KEPT_BYTES = 256 << 10
# A part of a larger buffer is cut out on the device, before it is downloaded.
_WHOLE_BYTES = 1024


def _as_bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.reshape(-1).as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _upload(storage: Storage, data: torch.Tensor) -> None:
    """`data` has its bytes, is ours alone, and is padded only at the end if at all."""
    dtype, _, extent = storage.held
    if dtype not in HLO_TYPES:
        # All ops on it run on the host anyway.
        storage.buffer, storage.on_host = None, data.clone()
        return
    padded = data
    if (size := math.prod(extent) * dtype.itemsize) != len(data):
        padded = torch.zeros(size, dtype=torch.uint8, device=HOST)
        padded[: len(data)] = data[:size]
    with checks.as_on_cuda():
        storage.take(storage.owner.put(padded.view(dtype).view(extent)))
    storage.on_host = data if len(data) <= _KEPT_BYTES else None


def prepare(tensor: torch.Tensor) -> Storage:
    """Its storage, in its dtype, and on the device unless it is blank."""
    storage = storage_of(tensor)
    is_here = storage.on_host is not None and storage.buffer is None
    if (storage.held.dtype is tensor.dtype and not is_here) or not tensor.numel():
        return storage
    data = None if storage.is_blank else storage.on_host if is_here else _download(storage)
    if storage.slot is not None:
        batches.flush()
    if storage.held.dtype is not tensor.dtype:
        order, count = storages.whole_order(tensor), -(-storage.nbytes // tensor.itemsize)
        shape = [count] if order is None else [tensor.shape[axis] for axis in order]
        storage.held, storage.split = Held.exactly(tensor.dtype, shape), ()
    if data is not None:
        _upload(storage, data)
    return storage


def spread(tensor: torch.Tensor) -> bool:
    """Upload a small tensor whose sizes change once more, flat and padded to one of a few lengths.

    Otherwise each size would need a program, if only to pad it.
    """
    storage = storage_of(tensor)
    dtype, shape, extent = storage.held
    if storage.on_host is None or shape != extent or storages.whole_order(tensor) is None:
        return False
    if storage.slot is not None:
        batches.flush()
    count = math.prod(shape)
    # Never the length itself, which would make it look like any other flat buffer.
    length = next(n for n in (64, 256, *(1024 << power for power in range(64))) if n > count)
    storage.held = Held(dtype, (count,), (length,))
    _upload(storage, storage.on_host)
    return True


@functools.lru_cache(maxsize=4096)
def _copying(
    dtype: torch.dtype,
    dims: tuple[int | None, ...],
    capacities: tuple[int, ...],
    source: tuple[Window | None, int, bool, bool],
    target: Window,
) -> Step:
    numbers = iter(range(len(capacities)))
    shape = [steps.symbol(next(numbers)) if dim is None else dim for dim in dims]
    var = steps.tensor_var(dtype, shape, HOST)
    return Step(None, capacities, (Access(var, dtype, *source),), (Access(var, dtype, target),))


def relayout(
    tensor: torch.Tensor, order: Sequence[int], extent: Sequence[int], split: pjrt.Sharding
) -> Storage:
    """A pending copy, with its axes in `order`, and padded to `extent`. It has elements."""
    source, shape = prepare(tensor), tensor.shape
    held = Held(tensor.dtype, tuple(shape[axis] for axis in order), tuple(extent[a] for a in order))
    target = storages.allocate(source.owner, held)
    target.split = split
    window, numbers = window_in(source.held, tensor)
    padded = [axis for axis, n in enumerate(shape) if steps.SMALLEST_SYMBOL <= n != extent[axis]]
    step = _copying(
        tensor.dtype,
        tuple(None if axis in padded else n for axis, n in enumerate(shape)),
        tuple(extent[axis] for axis in padded),
        (None, 0, False, False)
        if source.is_blank
        else (window, len(numbers), tensor.is_conj(), tensor.is_neg()),
        window_of(held, shape, layout.dense_strides(shape, order), 0)[0],
    )
    ints = [shape[axis] for axis in padded] + numbers * (not source.is_blank)
    batches.current(source.owner).add(step, [source, target], ints, is_split_stated=True)
    return target


def _settled(storage: Storage) -> xla.Buffer:
    storage.owner.require_usable()
    batches.end()
    checks.settle()
    return storage.buffer


def _download(storage: Storage) -> torch.Tensor:
    """All its bytes. If other processes hold parts, they must all ask at once."""
    shape = storage.held.shape
    if storage.split and storage.owner.hosts:
        storage = relayout(storage.whole(), range(len(shape)), shape, ())
    with checks.as_on_cuda():
        padded = storage.owner.get(_settled(storage))
    return _as_bytes(sliced(padded, tuple(map(range, shape))).contiguous())


def _box_of(tensor: torch.Tensor) -> tuple[pjrt.Box, list[int | None]] | None:
    """If it is a box in its buffer: that box, and the tensor's axis along each side."""
    dtype, shape, _ = storage_of(tensor).held
    axes = {s: axis for axis, (n, s) in enumerate(zip(tensor.shape, tensor.stride())) if n > 1}  # noqa: B905
    box, numbers = [], []
    for length, step in zip(shape, layout.dense_strides(shape), strict=True):
        numbers.append(axis := axes.pop(step, None) if length > 1 else None)
        start = tensor.storage_offset() // step % length
        box.append(range(start, start + (1 if axis is None else tensor.shape[axis])))
    is_within = all(span.stop <= length for span, length in zip(box, shape, strict=True))
    is_plain = dtype is tensor.dtype and not tensor.is_conj() and not tensor.is_neg()
    is_all = math.prod(map(len, box)) == tensor.numel()
    return (tuple(box), numbers) if is_within and is_plain and is_all else None


def _as_box(host: torch.Tensor, box: pjrt.Box, axes: Sequence[int | None]) -> torch.Tensor:
    return host.as_strided(list(map(len, box)), [0 if a is None else host.stride(a) for a in axes])


def _overlap(a: pjrt.Box, b: pjrt.Box) -> tuple[pjrt.Box, pjrt.Box] | None:
    """Counted from the corner of each."""
    both = [range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]

    def within(box: pjrt.Box) -> pjrt.Box:
        return tuple(range(s.start - o.start, s.stop - o.start) for s, o in zip(both, box))  # noqa: B905

    return (within(a), within(b)) if all(both) else None


def _download_part(part: xla.Buffer, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(part.shape, dtype=dtype, device=HOST)
    with checks.as_on_cuda():
        memory_of(tensor)[...] = np.asarray(part)
    events.count("downloaded_bytes", tensor.nbytes)
    return tensor


def _from_own_parts(tensor: torch.Tensor) -> torch.Tensor | None:
    """None unless this process's devices hold all of it."""
    if not (found := _box_of(tensor)):
        return None
    parts = dict(pjrt.parts_of(_settled(storage_of(tensor)))).items()
    pieces = [(part, *both) for box, part in parts if (both := _overlap(box, found[0]))]
    if sum(math.prod(map(len, there)) for _, there, _ in pieces) < tensor.numel():
        return None
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
    for part, there, here in pieces:
        sliced(_as_box(result, *found), here).copy_(
            sliced(_download_part(part, tensor.dtype), there)
        )
    return result


def to_host(tensor: torch.Tensor, as_it_lies: bool = False) -> torch.Tensor:
    """With `as_it_lies` it has the tensor's strides, and all of the storage around it."""
    storage, dtype = storage_of(tensor), tensor.dtype
    if storage.is_blank or not tensor.numel() or not storage.owner.has_values:
        checks.settle()
        return torch.zeros(tensor.shape, dtype=dtype, device=HOST)
    if storage.on_host is not None and (storage.buffer is None or batches.optimizing_thread):
        data = storage.on_host.clone()
    elif as_it_lies:
        data = _download(storage)
    elif storage.split and (found := _from_own_parts(tensor)) is not None:
        return found
    elif storage.nbytes > max(2 * tensor.nbytes, _WHOLE_BYTES):
        return to_host(tensor.clone())
    else:
        data = _download(storage)
    host = torch.empty(0, dtype=dtype, device=HOST)
    host.set_(data.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return private_use.with_signs_of(tensor, host)


def patch_own_parts(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Write what this process holds of a split tensor, with no word to the others."""
    storage = storage_of(target)
    if not storage.split or not (found := _box_of(target)):
        return False
    owner, (dtype, _, extent) = storage.owner, storage.held
    if not owner.has_values:
        return True
    old = None if storage.is_blank else pjrt.parts_of(_settled(storage))
    source, parts, kept = _as_box(source.expand(target.shape), *found), [], []
    for position, box in enumerate(owner.placement(storage.split).boxes(extent)):
        both, shape = _overlap(box, found[0]), list(map(len, box))
        if old and not both:
            parts.append(old[position][1])
            continue
        is_replaced = both and list(map(len, both[0])) == shape
        if old and not is_replaced:
            part = _download_part(old[position][1], dtype)
        else:
            part = torch.zeros(shape, dtype=dtype, device=HOST)
        if both:
            sliced(part, both[0]).copy_(sliced(source, both[1]))
        kept.append(part)
        parts.append(memory_of(part))
    with checks.as_on_cuda():
        storage.take(owner.put_parts(extent, parts, storage.split))
    return True


def replace(target: torch.Tensor, source: torch.Tensor, is_lazy: bool = False) -> bool:
    """If `target` is all of its storage, give that the values of a CPU tensor."""
    storage, order = storage_of(target), storages.whole_order(target)
    if order is None or target.is_conj() or target.is_neg() or storage.split:
        return False
    storage.owner.require_usable()
    if storage.slot is not None:
        batches.flush()
    stored = source.expand(target.shape).permute(order)
    storage.held = Held.exactly(target.dtype, stored.shape)
    if not storage.owner.has_values:
        storage.take(storage.owner.put(stored.to(target.dtype)))
        return True
    is_plain = stored.dtype is target.dtype and not stored.is_conj() and not stored.is_neg()
    if not (is_plain and stored.is_contiguous() and target.nbytes > _KEPT_BYTES):
        stored = torch.empty(stored.shape, dtype=target.dtype, device=HOST).copy_(stored)
    if is_lazy:
        storage.buffer, storage.on_host = None, _as_bytes(stored)
    else:
        _upload(storage, _as_bytes(stored))
    return True
