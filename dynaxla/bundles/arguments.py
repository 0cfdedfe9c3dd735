"""Check a call against a bundle's signature. XLA itself compares only the sizes in bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla import targets
from dynaxla.bundles import trees
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import constant, evaluate, holds, show, solve
from dynaxla.bundles.store import Signature
from dynaxla.compat.tensors import has_memory, is_lazy_zero


def flatten(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of a call, in the order of the signature's inputs."""
    positional, by_keyword = dict(signature["positional"]), dict(signature["keywords"])
    parameters = positional | by_keyword
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if len(args) + len(kwargs) != len(parameters) or given.keys() != parameters.keys():
        expected = [*positional, *(f"{name}=..." for name in by_keyword)]
        found = [*["..."] * len(args), *(f"{name}=..." for name in kwargs)]
        raise BundleError(f"the bundle takes ({', '.join(expected)}), not ({', '.join(found)})")
    leaves: dict[int, Any] = {}
    for name, tree in parameters.items():
        leaves |= trees.flatten(tree, given[name], name)
    return [leaves[index] for index in range(len(leaves))]


def _is_same_constant(value: Any, fixed: Any) -> bool:
    if isinstance(value, torch.Tensor) or getattr(value, "ndim", 0) > 0:
        return False
    both_are_nan = value != value and fixed != fixed
    return both_are_nan or value == fixed


def _lengths(spec: Mapping[str, Any], value: Any) -> list[tuple[str, Any, int]]:
    """What an input says of the sizes: each place, its expression, and its length here."""
    name = spec["name"]
    if "constant" in spec:
        if not _is_same_constant(value, fixed := constant(spec["constant"])):
            raise BundleError(f"{name} was fixed at {fixed!r} when it was exported")
        return []
    if "number" in spec:
        if not isinstance(value, int):
            raise BundleError(f"{name} must be an int, not {type(value).__name__}")
        return [(name, spec["number"], value)]
    if not isinstance(value, torch.Tensor):
        raise BundleError(f"{name} must be a tensor, not {type(value).__name__}")
    if str(value.device) != targets.HOST or value.layout != torch.strided:
        raise BundleError(f"{name} must be strided on cpu, not {value.layout} on {value.device}")
    if value.dtype != getattr(torch, spec["dtype"]):
        raise BundleError(f"{name} must be torch.{spec['dtype']}, not {value.dtype}")
    if value.ndim != len(spec["shape"]):
        expected = ", ".join(map(show, spec["shape"]))
        raise BundleError(f"{name} must have the shape [{expected}], not {list(value.shape)}")
    if not has_memory(value) and value.numel() and not is_lazy_zero(value):
        raise BundleError(f"{name} has no plain memory of its own")
    places = [f"axis {axis} of {name}" for axis in range(value.ndim)]
    return list(zip(places, spec["shape"], value.shape, strict=True))


def _check_range(name: str, value: int, spec: Mapping[str, Any]) -> None:
    buckets = spec["buckets"]
    if value < spec["min"]:
        raise BundleError(f"{name} is {value}, but the bundle was exported for {spec['min']} up")
    if value > buckets[-1]:
        raise BundleError(
            f"{name} is {value}, beyond the bundle's buckets {buckets}; export it with a larger one"
        )
    if "exact" in spec and value not in buckets:
        raise BundleError(f"{name} is {value}, but must be one of {buckets}: {spec['exact']}")


def sizes_of(signature: Signature, leaves: Sequence[Any]) -> dict[str, int]:
    """The value of each dynamic size in this call."""
    pairs = zip(signature["inputs"], leaves, strict=True)
    lengths = [length for spec, value in pairs for length in _lengths(spec, value)]
    sizes: dict[str, int] = {}
    for _, expression, length in lengths:
        sizes = solve(expression, length) | sizes
    for place, expression, length in lengths:
        if length != (expected := evaluate(expression, sizes)):
            formula = "" if isinstance(expression, int) else f" ({show(expression)})"
            raise BundleError(f"{place} is {length}, but must be {expected}{formula}")
    for name, spec in signature["sizes"].items():
        _check_range(name, sizes[name], spec)
    for condition in signature["conditions"]:
        if not holds(condition, sizes):
            raise BundleError(f"the bundle needs {show(condition)}, but the sizes are {sizes}")
    return sizes
