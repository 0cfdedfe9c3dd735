"""The nesting of arguments and results as JSON, without the classes that held them.

A tree is the index of a leaf, or one of ``{"tuple": [...]}``, ``{"list": [...]}`` and
``{"dict": [[key, tree], ...]}``; ``"namedtuple"`` and ``"record"`` are written like a dict, and a
record was a dataclass, such as a Hugging Face output.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dynaxla.bundles.errors import BundleError
from dynaxla.compat.exported import TreeSpec, children
from dynaxla.portable.modules import Record

Tree = Any


def _keys(spec: TreeSpec) -> Sequence[Any] | None:
    if hasattr(spec.context, "_fields"):
        return spec.context._fields
    if not isinstance(spec.type, type) or not isinstance(spec.context, list | tuple):
        return None
    if issubclass(spec.type, Mapping):
        return spec.context
    return spec.context[0] if dataclasses.is_dataclass(spec.type) else None


def describe(spec: TreeSpec, indices: Iterator[int]) -> Tree:
    if spec.is_leaf():
        return next(indices)
    parts = [describe(child, indices) for child in children(spec)]
    if spec.type in (tuple, list):
        return {spec.type.__name__: parts}
    # torch's own named results, such as that of topk, list their fields here.
    is_tuple = isinstance(spec.type, type) and issubclass(spec.type, tuple)
    keys = getattr(spec.type, "__match_args__", None) if is_tuple else _keys(spec)
    if keys is None or len(keys) != len(parts) or not all(isinstance(k, str | int) for k in keys):
        raise BundleError(
            f"a bundle cannot take or return a {getattr(spec.type, '__name__', spec.type)}; "
            "use tensors in tuples, lists, dicts, named tuples or dataclasses"
        )
    pairs = [list(pair) for pair in zip(keys, parts, strict=True)]
    if is_tuple or hasattr(spec.context, "_fields"):
        return {"namedtuple": pairs}
    return {"record" if dataclasses.is_dataclass(spec.type) else "dict": pairs}


def _branches(tree: Tree) -> tuple[str, list[tuple[Any, Tree]]]:
    [(kind, parts)] = tree.items()
    return kind, list(enumerate(parts) if kind in ("tuple", "list") else map(tuple, parts))


def leaf_names(tree: Tree, name: str) -> dict[int, str]:
    if isinstance(tree, int):
        return {tree: name}
    branches = _branches(tree)[1]
    return {i: n for key, part in branches for i, n in leaf_names(part, f"{name}[{key!r}]").items()}


def flatten(tree: Tree, value: Any, name: str) -> dict[int, Any]:
    """The leaves of an argument, by index."""
    if isinstance(tree, int):
        return {tree: value}
    kind, branches = _branches(tree)
    keys = [key for key, _ in branches]
    if isinstance(value, tuple | list) and kind in ("tuple", "list", "namedtuple"):
        items = dict(zip(keys, value, strict=True)) if len(value) == len(keys) else None
    elif isinstance(value, Mapping):
        items = dict(value)
    elif dataclasses.is_dataclass(value):
        items = {key: item for key, item in vars(value).items() if item is not None}
    else:
        items = None
    if items is None or set(items) != set(keys):
        contents = f"of {len(keys)} items" if kind in ("tuple", "list") else f"with the keys {keys}"
        raise BundleError(f"{name} must be a {kind} {contents}, as when it was exported")
    return {
        index: leaf
        for key, part in branches
        for index, leaf in flatten(part, items[key], f"{name}[{key!r}]").items()
    }


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    kind, branches = _branches(tree)
    items = {key: unflatten(part, leaves) for key, part in branches}
    if kind == "namedtuple":
        return _named_tuple(tuple(items))(*items.values())
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(items.values())
    return Record(items) if kind == "record" else items


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields)
