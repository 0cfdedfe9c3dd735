"""The kernel of every op that has a rule, and of its in-place and ``out=`` forms."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from dynaxla.compat import private_use
from dynaxla.compat.operators import operator_of
from dynaxla.devices.resident import ResidentDevice
from dynaxla.errors import Unsupported
from dynaxla.ir.plan import leaves, map_leaves
from dynaxla.lowering import table
from dynaxla.runtime.resident import batches, transfers
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Storage, storage_of
from dynaxla.torch_device import host, recipes
from dynaxla.torch_device.recipes import Arguments, Recipe

_MOST_RECIPES = 16_384
_FILLS = ("aten.fill", "aten.zero", "aten.full", "aten.zeros", "aten.ones")

_recipes: dict[Hashable, Recipe] = {}


def is_optimizing() -> bool:
    return batches.optimizing_thread == threading.get_ident()


def _flush() -> None:
    with storages.lock:
        batches.flush()


def _has_overlap(tensor: torch.Tensor) -> bool:
    return any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


class Kernel:
    """For the overload `called`, which computes what the overload `functional` does."""

    def __init__(self, called: Any, functional: Any) -> None:
        self.called, self.op = operator_of(called), operator_of(functional)
        self._returned = private_use.returned_arguments(called)
        self._own_floats = {
            p.name for p in self.op.parameters if recipes.always_takes_floats(self.op, p)
        }
        self._outs = [
            p.name
            for p in self.called.parameters
            if p.keyword_only and p.name in self.called.written
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with storages.lock, private_use.without_modes():
            arguments = self.called.bind(args, kwargs)
            owner = host.common_owner(arguments, self.called.written)
            owner.require_usable()
            if is_optimizing() and self._is_on_scalars(arguments):
                return host.run(self.called.function, args, kwargs, is_counted=False)
            is_accumulating = private_use.is_accumulating_gradient()
            is_deferred = is_accumulating or is_optimizing()
            if not is_deferred:
                batches.flush()
            try:
                returned = self._add(owner, arguments)
            except Unsupported:
                return host.run(self.called.function, args, kwargs)
            if is_accumulating:
                private_use.after_backward(_flush)
            elif not is_deferred:
                batches.flush()
            return returned

    def _end_setup(self, owner: ResidentDevice, targets: list[Storage]) -> None:
        """An optimizer's first step fills its state. Apart from that, it is like all later ones."""
        batch = batches.current(owner)
        fills = self.op.packet in _FILLS and all(storage.is_blank for storage in targets)
        if not fills and batch.only_fills and batch.entries:
            batches.flush()
        batches.current(owner).only_fills &= fills

    def _is_on_scalars(self, arguments: Arguments) -> bool:
        """Some optimizers keep their step counts on the device, and read each one back."""
        given = list(leaves(list(arguments.values())))
        is_scalar = any(map(host.is_ours, given)) or arguments.get("size") in ([], ())
        return is_scalar and all(map(host.is_known_scalar, given)) and not self.op.is_seeded

    def _describe(self, arguments: Arguments) -> tuple[Hashable, list[Storage], list[float]]:
        """All that its recipe depends on; the storages that it reads; and its floats."""
        key: list[Any] = [self, torch.get_default_dtype(), table.USER_RULES.get(self.op.name)]
        read, floats = [], []
        for name, value in arguments.items():
            is_list = isinstance(value, list | tuple)
            items = value if is_list else (value,)
            key.append(len(items) if is_list else None)
            if is_list and recipes.is_one_float(items):
                key.append("alike")
                items = items[:1]
            for item in items:
                if isinstance(item, torch.Tensor):
                    storage = transfers.prepare(item)
                    signs = item.is_conj(), item.is_neg()
                    lies = storage.held, storage.is_blank, storage.split, item.storage_offset()
                    key.append((storage.owner, item.dtype, item.shape, item.stride(), lies, signs))
                    if name not in self._outs:
                        read.append(storage)
                elif type(item) is float:
                    floats.append(item)
                    key.append(float if name in self._own_floats else repr(item))
                else:
                    key.append(None if isinstance(item, torch.Generator) else repr(item))
        return tuple(key), read, floats

    def _recipe(self, owner: ResidentDevice, arguments: Arguments, written: list[Any]) -> Recipe:
        try:
            returned = recipes.results_of(self.op, arguments)
        except Exception as error:
            # Its sizes depend on data, or else the host has eager's own words for what is wrong.
            raise Unsupported(str(error)) from None
        results = list(leaves(returned))
        if written and len(written) != len(results):
            raise Unsupported("it writes more than it returns")
        for target, result in zip(written, results, strict=False):
            can_cast = torch.can_cast(result.dtype, target.dtype)
            is_alike = result.dtype is target.dtype or (
                can_cast and (self.op.is_pointwise or not self._outs)
            )
            overlaps = _has_overlap(target) and self.op.packet not in _FILLS
            if overlaps:
                raise RuntimeError(
                    "unsupported operation: more than one element of the written-to tensor refers "
                    "to a single memory location. Please clone() the tensor before performing the "
                    "operation."
                )
            if not is_alike or (
                result.shape != target.shape and (target.numel() or not self._outs)
            ):
                raise Unsupported("its result does not fit")
            if result.shape != target.shape:
                transfers.prepare(target.resize_(result.shape))
        return recipes.recipe_for(
            self.op, owner, arguments, returned, written or [None] * len(results)
        )

    def _add(self, owner: ResidentDevice, arguments: Arguments) -> Any:
        def on_device(x: Any) -> Any:
            return (
                host.upload(owner, x) if isinstance(x, torch.Tensor) and not host.is_ours(x) else x
            )

        arguments = {name: map_leaves(on_device, value) for name, value in arguments.items()}
        written = [x for name in self.called.written for x in leaves(arguments[name])]
        key, read, floats = self._describe(arguments)
        # A float that the rule could not take as an operand is part of its step.
        if (recipe := _recipes.get(key) or _recipes.get((key, repr(floats)))) is None:
            recipe = self._recipe(owner, arguments, written)
            if len(_recipes) >= _MOST_RECIPES:
                _recipes.clear()
            if key == self._describe(arguments)[0]:
                _recipes[key if len(recipe.floats) == len(floats) else (key, repr(floats))] = recipe
        results = [new and _allocate(owner, new) for new in recipe.results]
        for tensor, held in zip(written, recipe.relaid, strict=True):
            if held:
                storage_of(tensor).held = held
        targets = [storage_of(x) for x in written or results if x is not None]
        ints = recipe.ints + _seeds(recipe, arguments)
        chosen = [floats[index] for index in recipe.floats]
        self._end_setup(owner, targets)
        batches.current(owner).add(recipe.step, read + targets, ints, chosen)
        if not self.called.written:
            return _as_returned(results, recipe.returns_many, len(self._returned))
        return _as_returned(
            [arguments[name] for name in self._returned if name], False, len(self._returned)
        )


def _allocate(owner: ResidentDevice, new: recipes.New) -> torch.Tensor:
    storage = storages.allocate(owner, new.held)
    return storage.view(new.held.dtype, new.shape, new.strides, new.offset)


def _seeds(recipe: Recipe, arguments: Arguments) -> list[int]:
    if not recipe.step.node or recipe.step.node.seed is None:
        return []
    return [host.seed_from(arguments.get("generator"))]


def _as_returned(values: Sequence[Any], is_many: bool, count: int) -> Any:
    if count == 1:
        return list(values) if is_many else values[0]
    return tuple(values) or None
