"""The kernels that a rule cannot be: those that allocate, copy, or need a value on the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from dynaxla.compat import pjrt, private_use
from dynaxla.compat.operators import aten
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.runtime.resident import agreement, transfers
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import storage_of
from dynaxla.targets import HOST, RESIDENT_TYPE
from dynaxla.torch_device import buckets, dispatch, host
from dynaxla.torch_device.dispatch import Kernel
from dynaxla.torch_device.host import is_ours

Function = TypeVar("Function", bound=Callable[..., Any])

KERNELS: dict[Any, Callable[..., Any]] = {}
VIEWS = (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default),
    *(aten.set_.source_Storage_storage_offset, aten.set_.source_Storage, aten.set_.source_Tensor),
)

_MASKS = (torch.bool, torch.uint8)
_zeros = Kernel(aten.zeros.default, aten.zeros.default)
_copy = Kernel(aten.copy_.default, aten.copy.default)
_convert = Kernel(aten._to_copy.default, aten._to_copy.default)
_index = Kernel(aten.index.Tensor, aten.index.Tensor)
_index_put = Kernel(aten.index_put_.default, aten.index_put.default)
_repeats = Kernel(aten.repeat_interleave.Tensor, aten.repeat_interleave.Tensor)


def kernel(*ops: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        KERNELS.update(dict.fromkeys(ops, function))
        return function

    return register


@kernel(aten.empty_strided.default)
def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any, **_: Any
) -> Tensor:
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    return storages.blank(host.owner_of(device), like.dtype, size, stride)


@kernel(aten.empty.memory_format)
def empty(
    size: Sequence[int], *, dtype: Any = None, device: Any, memory_format: Any = None, **_: Any
) -> Tensor:
    like = torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format)
    return storages.blank(host.owner_of(device), like.dtype, size, like.stride())


@kernel(aten.zeros.default)
def zeros(size: Sequence[int], **keywords: Any) -> Tensor:
    """A blank storage reads as zeros. Autograd asks for those of each result that was not used."""
    return (empty if private_use.is_in_backward() else _zeros)(size, **keywords)


@kernel(aten.empty_like.default)
def empty_like(
    x: Tensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any
) -> Tensor:
    """Split as `x` is, and so an optimizer's state as its parameter."""
    if isinstance(x, torch.nn.Parameter):
        buckets.note_weight(x.shape)
    model = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    like = torch.empty_like(model, dtype=dtype, memory_format=memory_format)
    result = torch.empty_strided(
        x.shape, like.stride(), dtype=like.dtype, device=device or x.device
    )
    if is_ours(x) and result.device == x.device and (split := storages.sharding_of(x)):
        order, mesh = storages.whole_order(result) or (), dict(storage_of(x).owner.handle.axes)
        even = {
            a: own
            for a, own in enumerate(split)
            if not x.shape[a] % math.prod(map(mesh.__getitem__, own))
        }
        storage_of(result).split = pjrt.trimmed(even.get(axis, ()) for axis in order)
    return result


@kernel(aten.set_.default)
def set_empty(x: Tensor) -> Tensor:
    return private_use.point_at(x, storage_of(x).new(), 0, (0,), (1,))


@kernel(aten.resize_.default)
def resize(x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    """Past the end of its storage it gets a new one, which other views do not follow."""
    like = torch.empty(size, dtype=x.dtype, device="meta", memory_format=memory_format)
    if like.shape == x.shape and memory_format is None:
        return x
    storage, offset = storage_of(x), int(x.storage_offset())
    if like.numel() and (offset + like.numel()) * x.itemsize > storage.nbytes:
        count = storage.nbytes // x.itemsize
        old = storage.view(x.dtype, (count,), (1,))
        storage = storage_of(storages.blank(storage.owner, x.dtype, size, like.stride(), offset))
        if count:
            storage.view(x.dtype, (count,), (1,)).copy_(old)
    return private_use.point_at(x, storage.in_torch(), offset, size, like.stride())


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    facts = [
        (x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()) for x in (a, b)
    ]
    return storage_of(a) is storage_of(b) and facts[0] == facts[1]


@kernel(aten.copy_.default)
def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.device == source.device and {target.dtype, source.dtype} <= HLO_TYPES.keys():
        return target if _is_same_view(target, source) else _copy(target, source)
    with storages.lock, private_use.without_modes():
        if isinstance(source, torch.nn.Parameter):
            buckets.note_weight(source.shape)
        source = transfers.to_host(source) if is_ours(source) else source.detach().to(HOST)
        if not is_ours(target):
            return target.copy_(source)
        source, owner = source.expand(target.shape), storage_of(target).owner
        if not target.numel():
            return target
        is_lazy = dispatch.is_optimizing() and target.numel() == 1
        if not (
            transfers.patch_own_parts(target, source) or transfers.replace(target, source, is_lazy)
        ):
            _copy(target, host.upload(owner, source))
        agreement.note_upload(target, source)
        return target


@kernel(aten._copy_from.default)
def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    return copy(target, source)


@kernel(aten._to_copy.default)
def to_copy(x: Tensor, *, device: Any = None, **keywords: Any) -> Tensor:
    is_here = device is None or (
        device.type == RESIDENT_TYPE and is_ours(x) and host.owner_of(device).place == x.device
    )
    if is_here:
        return _convert(x, **keywords)
    # Not in `copy`: each process loads a checkpoint's tensors in an order of its own.
    if device.type == RESIDENT_TYPE and x.ndim and (others := host.owner_of(device).hosts):
        facts = ["a move to the device", agreement.type_text(x.dtype, x.shape)]
        # A weight may yet be loaded, so its values are compared when it is used.
        is_data = str(x.device) == HOST and not isinstance(x, torch.nn.Parameter)
        others.agree([*facts, agreement.values_text(x)] if is_data else facts)
    return copy(empty_like(x, device=device, **keywords), x)


@kernel(aten._local_scalar_dense.default)
def item(x: Tensor) -> Any:
    with storages.lock, private_use.without_modes():
        return transfers.to_host(x).item()


@kernel(aten.equal.default)
def equal(a: Tensor, b: Tensor) -> bool:
    if a.device != b.device:
        raise host.mixing(a.device, b.device)
    return a.shape == b.shape and bool(a.eq(b).all())


@kernel(aten._assert_async.default, aten._assert_async.msg)
def assert_true(
    x: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero"
) -> None:
    if not x:
        raise RuntimeError(message)


@kernel(aten.record_stream.default)
def record_stream(x: Tensor, stream: Any) -> None:
    """There is one stream, and XLA keeps a buffer for as long as it reads it."""


@kernel(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    return torch.nonzero_static(x, size=int(x.count_nonzero()))


@kernel(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@kernel(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    return _repeats(repeats, output_size=int(repeats.sum()) if output_size is None else output_size)


def _positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            positions.append(index)
        elif index.shape != x.shape[len(positions) :][: index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {len(positions)}"
            )
        else:
            positions += index.nonzero().unbind(1)
    return positions


@kernel(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if not is_ours(x):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    return _index(x, _positions(x, indices))


@kernel(aten.index_put_.default, aten._index_put_impl_.default)
def index_put_(
    x: Tensor, indices: Sequence[Tensor | None], values: Any, accumulate: bool = False, *_: Any
) -> Tensor:
    values = (
        values if isinstance(values, Tensor) else torch.tensor(values, dtype=x.dtype, device=HOST)
    )
    first: Any = indices[0]
    is_masked = len(indices) == 1 and is_ours(first) and first.dtype is torch.bool
    is_filled = is_masked and not accumulate and values.numel() == 1
    if is_filled and first.shape == x.shape[: first.ndim]:
        # This needs no count on the host.
        mask = first.reshape(*first.shape, *[1] * (x.ndim - first.ndim))
        return x.masked_fill_(mask, values.reshape(()) if is_ours(values) else values.item())
    return _index_put(x, _positions(x, indices), values, accumulate)


@kernel(aten.index_put.default)
def index_put(x: Tensor, *arguments: Any) -> Tensor:
    return index_put_(x.clone(), *arguments)


@kernel(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    """It updates the running statistics, although its schema does not say so."""
    if mean is None and variance is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, *rest)
    if mean is None or variance is None:
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, training, *rest
    )
    aten._foreach_copy_([mean.detach(), variance.detach()], [new_mean, new_variance])
    return tuple(results)
