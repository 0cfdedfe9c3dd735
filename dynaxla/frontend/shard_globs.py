"""Check that the globs of the option `shard` suit a graph's parameters and inputs."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from dynaxla.compat import dynamo, frame_hooks
from dynaxla.compat.pjrt import Sharding
from dynaxla.errors import OptionError
from dynaxla.frontend.shard_names import dotted, first_match, matches
from dynaxla.options import Options, warn_once

_POSITIONAL = re.compile(r"^args\[(\d+)\]")
_NAMES_SHOWN = 12

_matched: set[tuple[Any, str]] = set()
"""The globs that some graph has had a use for; after a graph break, the next one need not."""


def with_parameter_names(names: Sequence[str], variables: Mapping[str, Any]) -> list[str]:
    """A wrapper's ``args[0]`` gets the name that the wrapped `forward` has for it."""
    wrapped = next((variables[key] for key in ("fn", "self", "func") if key in variables), None)
    try:
        signature = inspect.signature(getattr(wrapped, "forward", wrapped))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return list(names)
    named = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    by_position = {str(position): name for position, name in enumerate(named)}
    return [_POSITIONAL.sub(lambda at: by_position.get(at[1], at[0]), name) for name in names]


def _within_reach(variables: Mapping[str, Any]) -> Iterator[str]:
    """The tensors that the function has, whether or not this graph reads them."""
    for name, value in variables.items():
        if isinstance(value, torch.nn.Module):
            for inner, _ in (*value.named_parameters("", True, False), *value.named_buffers()):
                yield f"{name}.{inner}"
        elif isinstance(value, torch.Tensor):
            yield name
        elif isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from (f"{name}[{key!r}]" for key, x in items if isinstance(x, torch.Tensor))


def _check_fit(
    name: str, shape: Sequence[Any], glob: str, split: Sharding, options: Options
) -> None:
    if len(split) > len(shape):
        raise OptionError(
            f"option 'shard' gives {glob!r} {len(split)} axes, but {name} has only {len(shape)}"
        )
    for axis, (size, names) in enumerate(zip(shape, split, strict=False)):
        count = math.prod(dict(options.mesh)[each] for each in names)
        # A size that changes is padded until it divides. One that Dynamo fixes, as it does a last
        # batch of one, stays whole: only a function's first call says that the mesh is unsuitable.
        if isinstance(size, int) and size > 1 and size % count and not dynamo.recompile_reason():
            raise OptionError(
                f"option 'shard' splits axis {axis} of {name} over {' and '.join(names)}, but its "
                f"size {size} is not divisible by {count}. The mesh must divide it evenly"
            )


def _unmatched(glob: str, names: Iterable[str]) -> str:
    known = list(dict.fromkeys(re.sub(r"^(self|fn|kwargs)\.", "", dotted(n)) for n in names))
    rest = f", and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else ""
    return (
        f"in option 'shard', {glob!r} matches no parameter or input. "
        f"Their names are {', '.join(sorted(known, key=len)[:_NAMES_SHOWN])}{rest}"
    )


def checked_names(module: GraphModule, names: Sequence[str], options: Options) -> list[str]:
    """The names of the inputs of Dynamo's graph, once the globs have been found to suit them."""
    variables, is_outermost = dynamo.traced_variables(), frame_hooks.is_outermost_frame()
    names = with_parameter_names(names, variables)
    values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    shapes = {n: v.shape for n, v in zip(names, values, strict=False) if torch.is_tensor(v)}
    for name, shape in shapes.items():
        if found := first_match(name, options):
            _check_fit(name, shape, *found, options)
    known = [*shapes, *with_parameter_names(list(_within_reach(variables)), variables)]
    for glob, _ in options.shard:
        if any(matches(glob, name) for name in known):
            _matched.add((options.shard, glob))
        elif is_outermost and (not dynamo.break_after(module) or _holds_a_module(variables)):
            raise OptionError(_unmatched(glob, known))
        elif (options.shard, glob) not in _matched:
            warn_once(f"{_unmatched(glob, known)}. A graph break may have hidden others")
    return names


def _holds_a_module(variables: Mapping[str, Any]) -> bool:
    """Then the weights that later graphs read are known already."""
    return any(isinstance(value, torch.nn.Module) for value in variables.values())
