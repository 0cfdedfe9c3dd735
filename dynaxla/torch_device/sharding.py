"""`dynaxla.shard`: put a module's state, or a tensor, on a mesh in parts."""

import fnmatch
import math
from collections.abc import Sequence
from typing import Any

import torch

from dynaxla import options
from dynaxla.compat import pjrt
from dynaxla.devices import hosts
from dynaxla.devices.remote import sliced
from dynaxla.devices.resident import ResidentDevice
from dynaxla.errors import DynaxlaError, OptionError
from dynaxla.ir import layout
from dynaxla.runtime.resident import agreement, batches, transfers
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Held, storage_of
from dynaxla.targets import HOST
from dynaxla.targets.pjrt.sharding import part_count
from dynaxla.torch_device import buckets, host, registration

# Splitting a smaller parameter saves less than gathering it costs.
_FEWEST_ELEMENTS = 1024
_NAMES_SHOWN = 12


def _mesh_for(tensors: Sequence[torch.Tensor]) -> ResidentDevice:
    owners = [storage_of(x).owner for x in tensors if host.is_ours(x)]
    for owner in [*owners, *registration.latest_mesh]:
        if owner.handle.axes:
            return owner
    raise DynaxlaError("shard needs a mesh: first call dynaxla.device(platform, mesh={'data': 4})")


def _parsed(globs: Any, owner: ResidentDevice) -> tuple[tuple[str, pjrt.Sharding], ...]:
    return options.resolve({"mesh": dict(owner.handle.axes), "shard": globs}).shard


def _blank(
    owner: ResidentDevice, dtype: torch.dtype, shape: Sequence[int], split: pjrt.Sharding
) -> torch.Tensor:
    """An axis that does not divide is padded."""
    counts = [part_count(names, owner.handle.axes) for names in split] + [1] * len(shape)
    extent = tuple(n + -n % count for n, count in zip(shape, counts, strict=False))
    storage = storages.allocate(owner, Held(dtype, tuple(shape), extent))
    storage.split = pjrt.trimmed(split) if math.prod(shape) else ()
    return storage.view(dtype, shape, layout.dense_strides(shape))


def _check_rank(name: str, tensor: torch.Tensor, split: pjrt.Sharding) -> None:
    if len(split) > tensor.ndim:
        raise OptionError(f"shard is given {len(split)} axes for {name}, which has {tensor.ndim}")


def _evenly(shape: Sequence[int], mesh: pjrt.Axes) -> pjrt.Sharding:
    """Over each axis of the mesh, the first of the tensor's that it still divides."""
    split: list[tuple[str, ...]] = [()] * len(shape)
    for name, _ in mesh if math.prod(shape) >= _FEWEST_ELEMENTS else ():
        for axis, size in enumerate(shape):
            if not size % part_count((*split[axis], name), mesh):
                split[axis] += (name,)
                break
    return pjrt.trimmed(split)


def _by_globs(
    named: Sequence[tuple[str, torch.Tensor]], globs: Any, owner: ResidentDevice
) -> dict[int, pjrt.Sharding]:
    found: dict[int, pjrt.Sharding] = {}
    for glob, split in _parsed(globs, owner):
        if not (matches := [pair for pair in named if fnmatch.fnmatchcase(pair[0], glob)]):
            names = ", ".join(name for name, _ in named[:_NAMES_SHOWN])
            raise OptionError(f"{glob!r} matches no parameter or buffer. The first are {names}")
        for name, tensor in (pair for pair in matches if id(pair[1]) not in found):
            _check_rank(name, tensor, found.setdefault(id(tensor), split))
            for axis, (size, own) in enumerate(zip(tensor.shape, split, strict=False)):
                if size % (count := part_count(own, owner.handle.axes)):
                    raise OptionError(
                        f"{glob!r} splits axis {axis} of {name} over {' and '.join(own)}, but its "
                        f"size {size} is not divisible by {count}"
                    )
    return found


def _of_first_process(tensor: torch.Tensor, owner: ResidentDevice) -> torch.Tensor:
    """As under DDP, processes that were not seeded alike all start from the first one's values."""
    if not owner.hosts or str(tensor.device) != HOST:
        return tensor
    facts = ["shard of a module", agreement.type_text(tensor.dtype, tensor.shape)]
    if len(set(owner.hosts.agree(facts, agreement.checksum(tensor)))) == 1:
        return tensor
    for_each_device = tensor.expand(len(owner.handle.local), *tensor.shape)
    return _from_part(for_each_device, (tuple(dict(owner.handle.axes)),), owner)[0]


def _moved(tensor: torch.Tensor, owner: ResidentDevice, split: pjrt.Sharding) -> torch.Tensor:
    """Each process has the whole of it, or it has no values yet."""
    tensor = _of_first_process(tensor, owner)
    if tensor.device == owner.place and tensor.numel():
        with storages.lock:
            storage = transfers.relayout(
                tensor, range(tensor.ndim), tensor.shape, pjrt.trimmed(split)
            )
            batches.flush()
        return storage.whole()
    moved = _blank(owner, tensor.dtype, tensor.shape, split)
    if not tensor.is_meta:
        return moved.copy_(tensor)
    # What is then neither loaded nor initialized shows at once.
    return moved.fill_(math.nan if tensor.is_floating_point() else 0)


def _repoint(tensor: torch.Tensor, moved: torch.Tensor) -> None:
    """It stays the same object, so that weights stay tied and an optimizer keeps them."""
    if not tensor.is_meta:
        tensor.data = moved
        return
    if isinstance(tensor, torch.nn.Parameter):
        moved = torch.nn.Parameter(moved, tensor.requires_grad)
    vars(moved).update(vars(tensor))
    torch.utils.swap_tensors(tensor, moved)


@torch.no_grad()
def _shard_module(module: torch.nn.Module, how: Any) -> None:
    named = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    owner = _mesh_for([tensor for _, tensor in named])
    if isinstance(how, str) and how.strip().lower() == "auto":
        splits = {id(x): _evenly(x.shape, owner.handle.axes) for x in module.parameters()}
    else:
        splits = _by_globs(named, how, owner)
    for key, tensor in {id(tensor): tensor for _, tensor in named}.items():
        buckets.note_weight(tensor.shape)
        gradient, split = tensor.grad, splits.get(key, ())
        _repoint(tensor, _moved(tensor.detach(), owner, split))
        if gradient is not None:
            _repoint(gradient, _moved(gradient, owner, split))
            tensor.grad = gradient


def _compare_parts(others: hosts.Hosts, part: torch.Tensor, place: str) -> None:
    """All have one shape, and processes that hold the same `place` give the same values."""
    values = "" if part.is_meta else agreement.values_text(part)
    given = others.agree(["shard", agreement.type_text(part.dtype, part.shape)], [place, values])
    if len(set(map(tuple, given))) > len(dict(given)):
        raise hosts.disagreement("shard", [f"{text} as part {place}" for place, text in given])


def _from_part(part: torch.Tensor, axes: Any, owner: ResidentDevice) -> torch.Tensor:
    [(_, split)] = _parsed({"the tensor": axes}, owner)
    _check_rank("the tensor", part, split)
    # With one element in each part, the boxes number the parts that this process has.
    counts = [part_count(names, owner.handle.axes) for names in split]
    boxes = owner.placement(split).boxes(tuple(counts))
    own = [sorted({box[axis].start for box in boxes}) for axis in range(len(split))]
    if owner.hosts:
        _compare_parts(owner.hosts, part, str(own))
    shape, box = list(part.shape), list(map(range, part.shape))
    for axis, (numbers, count) in enumerate(zip(own, counts, strict=True)):
        if len(numbers) == count:
            continue
        each, rest = divmod(shape[axis], len(numbers))
        if rest or numbers[-1] - numbers[0] >= len(numbers):
            raise DynaxlaError(
                f"axis {axis} of this process's part has size {shape[axis]}, which cannot be "
                f"shared evenly among its {len(numbers)} neighbouring devices along "
                f"{' and '.join(split[axis])}"
            )
        shape[axis], box[axis] = each * count, range(each * numbers[0], each * (numbers[-1] + 1))
    whole = _blank(owner, part.dtype, shape, split)
    if part.is_meta:
        return whole.zero_()
    sliced(whole, tuple(box)).copy_(part.detach().to(HOST))
    return whole.requires_grad_(part.requires_grad)


def shard(what: Any, how: Any, /) -> Any:
    """Put a module or a tensor on the mesh that `dynaxla.device` has last made, and return it.

    A module is moved in place. `how` is "auto", which splits each large parameter, or a dict from
    globs to axes, as for the option `shard`. All processes get the first one's values. On
    ``meta``, it takes no memory on any host.

    A tensor is this process's part of the whole that is returned. `how` has, for each of its
    leading axes, an axis of the mesh, a tuple of them, or None.
    """
    if isinstance(what, torch.nn.Module):
        _shard_module(what, how)
        return what
    if not isinstance(what, torch.Tensor):
        raise TypeError(f"shard takes a module or a tensor, not a {type(what).__name__}")
    return _from_part(what, how, _mesh_for([what]))
