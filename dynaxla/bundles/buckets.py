"""Name the dynamic sizes as the user did, and settle the buckets of each."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dynaxla import options
from dynaxla.bundles.errors import BundleError

Stated = Sequence[int] | Mapping[str, Sequence[int]] | None

_DEFAULT_COUNT = 5


def _walk(spec: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(spec, Mapping | list | tuple):
        for key, part in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            yield from _walk(part, f"{name}[{key!r}]")
    elif hasattr(root := getattr(spec, "root", spec), "__name__"):
        yield name, root.__name__


def dim_names(model: torch.nn.Module, dynamic_shapes: Any) -> dict[str, str]:
    """The name of each `Dim` by its place, such as ``{"x[0]": "batch"}``."""
    if isinstance(dynamic_shapes, list | tuple):
        parameters = inspect.signature(model.forward).parameters
        dynamic_shapes = dict(zip(parameters, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping):
        return {}
    return dict(pair for name, spec in dynamic_shapes.items() for pair in _walk(spec, name))


def _checked(buckets: Any) -> list[int]:
    try:
        return list(options.parse_buckets(buckets))
    except ValueError as expected:
        raise BundleError(f"buckets must be {expected}, not {buckets!r}") from None


def stated_for(stated: Stated, aliases: Mapping[str, str]) -> dict[str, list[int]]:
    """The user's buckets by size. `aliases` maps each way to name a size to its name."""
    if stated is None:
        return {}
    if not aliases:
        raise BundleError("buckets were given, but no size is dynamic; give dynamic_shapes too")
    if not isinstance(stated, Mapping):
        return dict.fromkeys(aliases.values(), _checked(stated))
    named = {getattr(key, "__name__", key): buckets for key, buckets in stated.items()}
    if unknown := [name for name in named if name not in aliases]:
        known = ", ".join(dict.fromkeys(aliases.values()))
        raise BundleError(f"buckets names {unknown[0]!r}, but the dynamic sizes are {known}")
    return {aliases[name]: _checked(buckets) for name, buckets in named.items()}


def choose(name: str, lowest: int, highest: float, stated: list[int] | None) -> list[int]:
    """The stated buckets, cut to the size's range; or its maximum and powers of two below it."""
    if stated is None:
        if math.isinf(highest):
            raise BundleError(
                f"the size {name} has no maximum; give its Dim a max=, or state its buckets, "
                f"as in buckets={{{name!r}: [32, 128]}}"
            )
        stated = [2**power for power in range(int(highest - 1).bit_length() + 1)][-_DEFAULT_COUNT:]
    buckets = sorted({int(min(size, highest)) for size in stated if size >= lowest})
    if not buckets:
        raise BundleError(f"every bucket of {name} is below its minimum of {lowest}")
    return buckets
