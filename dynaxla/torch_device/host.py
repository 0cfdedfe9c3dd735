"""Run an op in ATen, on CPU copies of its tensors."""

from typing import Any

import torch

from dynaxla import events, targets
from dynaxla.compat import private_use
from dynaxla.compat.operators import operator_of
from dynaxla.devices import resident
from dynaxla.devices.resident import ResidentDevice
from dynaxla.ir import traits
from dynaxla.ir.plan import leaves, map_leaves
from dynaxla.runtime.resident import agreement, transfers
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Storage, storage_of
from dynaxla.targets import HOST


def is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == targets.RESIDENT_TYPE


def owner_of(place: torch.device) -> ResidentDevice:
    if (found := resident.by_name.get(f"{place.type}:{place.index or 0}")) is None:
        raise RuntimeError(f"there is no device {place}; dynaxla.device() makes them")
    return found


def mixing(first: object, second: object) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}!"
    )


def common_owner(arguments: dict[str, Any], written: list[str]) -> ResidentDevice:
    """As on CUDA, only scalars and indices may come from the CPU."""
    given = [(name, x) for name, value in arguments.items() for x in leaves(value)]
    tensors = [(name, x) for name, x in given if isinstance(x, torch.Tensor)]
    places = [x.device for _, x in tensors if is_ours(x)]
    place = places[0] if places else next(x for _, x in given if isinstance(x, torch.device))
    for name, tensor in tensors:
        is_light = (not tensor.ndim or name in _FROM_THE_HOST) and name not in written
        if tensor.device != place and not (is_light and str(tensor.device) == HOST):
            raise mixing(place, tensor.device)
    return owner_of(place)


_FROM_THE_HOST = ("indices", "scalars", "batch_sizes", "lengths", "input_lengths", "target_lengths")


def upload(owner: ResidentDevice, tensor: torch.Tensor, is_lazy: bool = False) -> torch.Tensor:
    """With its strides, if it is dense."""
    dense = storages.blank(
        owner, tensor.dtype, tensor.shape, torch.empty_like(tensor, device="meta").stride()
    )
    if tensor.numel():
        transfers.replace(dense, tensor, is_lazy)
        agreement.note_upload(dense, tensor)
    return dense


def seed_from(generator: torch.Generator | None) -> int:
    drawn = torch.empty((), dtype=torch.int64, device=HOST)
    return int(drawn.random_(generator=generator or resident.generator))


def _generator(owner: ResidentDevice, name: str, given: torch.Generator | None) -> torch.Generator:
    """The processes of a mesh must all draw the same numbers."""
    if not owner.hosts:
        return given or resident.generator
    return torch.Generator(HOST).manual_seed(owner.hosts.agree([name], seed_from(given))[0])


def run(function: Any, args: Any, kwargs: Any, is_counted: bool = True) -> Any:
    """Uncounted, it is arithmetic on an optimizer's scalars, whose results stay here too."""
    op = operator_of(function)
    arguments = op.bind(args, kwargs)
    owner, originals = common_owner(arguments, op.written), dict[int, torch.Tensor]()
    written = [x for name in op.written for x in leaves(arguments[name]) if is_ours(x)]
    copies: dict[int, torch.Tensor] = {}

    def on_host(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == targets.RESIDENT_TYPE:
            return torch.device(HOST)
        if not is_ours(value):
            return value
        if id(value) not in copies:
            copies[id(value)] = transfers.to_host(value, as_it_lies=traits.of(op).addresses_storage)
            if any(value is each for each in written):
                # The op may resize it.
                copies[id(value)] = copies[id(value)].clone()
            originals[id(copies[id(value)])] = value
        return copies[id(value)]

    args, kwargs = map_leaves(on_host, (args, kwargs))
    if op.is_seeded and any(p.name == "generator" for p in op.parameters[len(args) :]):
        kwargs = kwargs | {"generator": _generator(owner, op.name, kwargs.get("generator"))}
    returned = function(*args, **kwargs)
    if is_counted:
        events.count_op("fallback_ops", op.name)
    for tensor in written:
        new = copies[id(tensor)]
        if tensor.shape != new.shape:
            tensor.resize_(new.shape)
        if is_counted or not transfers.replace(tensor, new, is_lazy=True):
            tensor.copy_(new)

    def back(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if (original := originals.get(id(value))) is not None:
            return original
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise NotImplementedError(f"{owner.place} holds only strided tensors, not that of {op}")
        return upload(owner, value, is_lazy=not is_counted)

    return None if op.returns_nothing else map_leaves(back, returned)


def fallback(function: Any, *args: Any, **kwargs: Any) -> Any:
    with storages.lock, private_use.without_modes():
        return run(function, args, kwargs)


def is_known_scalar(value: Any) -> bool:
    if not is_ours(value):
        return True
    storage: Storage = storage_of(value)
    return storage.nbytes == value.itemsize and (storage.on_host is not None or storage.is_blank)
