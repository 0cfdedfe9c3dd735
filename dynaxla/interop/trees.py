"""Take nested arguments apart, and put them together again.

torch's pytrees and JAX's know different classes, JAX's sort a dict's keys, and Dynamo cannot trace
JAX's. Dynamo can trace this code, and a skeleton holds only values that it treats as constants.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

Skeleton = tuple[Any, ...]
"""``(kind, keys, children)``. A leaf's kind is `ARRAY` or `STATIC`."""

ARRAY, STATIC = "array", "static"
_DICTS = (dict, torch.nn.ParameterDict)


def _parts(tree: Any) -> tuple[Any, tuple[Any, ...], list[Any]] | None:
    if isinstance(tree, _DICTS):
        kind = OrderedDict if type(tree) is OrderedDict else dict
        return kind, tuple(tree.keys()), list(tree.values())
    if isinstance(tree, tuple):
        return (type(tree) if hasattr(type(tree), "_fields") else tuple), (), list(tree)
    if isinstance(tree, (list, torch.nn.ParameterList)):
        return list, (), list(tree)
    if torch.compiler.is_dynamo_compiling() or dataclasses.is_dataclass(tree):
        return _fields(tree)
    children, structure = jax.tree.flatten(tree, lambda child: child is not tree)
    return (structure, (), children) if children and children[0] is not tree else None


def _fields(tree: Any) -> tuple[Any, tuple[Any, ...], list[Any]] | None:
    if isinstance(tree, type) or not hasattr(type(tree), "__dataclass_fields__"):
        return None
    names = tuple([field.name for field in dataclasses.fields(tree) if field.init])
    return type(tree), names, [getattr(tree, name) for name in names]


def split(tree: Any, is_array: Callable[[Any], bool]) -> tuple[Skeleton, list[Any], list[Any]]:
    """Its skeleton, the leaves that are arrays, and the other leaves."""
    arrays: list[Any] = []
    constants: list[Any] = []
    return _split(tree, is_array, arrays, constants), arrays, constants


def _split(
    tree: Any, is_array: Callable[[Any], bool], arrays: list[Any], constants: list[Any]
) -> Skeleton:
    is_plain = isinstance(tree, (torch.Tensor, int, float, str, type(None)))
    parts = None if is_plain else _parts(tree)
    if parts is None:
        kind = ARRAY if is_array(tree) else STATIC
        (arrays if kind == ARRAY else constants).append(tree)
        return kind, (), ()
    kind, keys, children = parts
    return kind, keys, tuple([_split(child, is_array, arrays, constants) for child in children])


def join(skeleton: Skeleton, arrays: Iterator[Any], constants: Iterator[Any]) -> Any:
    kind, keys, inner = skeleton
    if isinstance(kind, str):
        return next(arrays if kind == ARRAY else constants)
    children = [join(child, arrays, constants) for child in inner]
    if kind is tuple or kind is list:
        return kind(children)
    if not isinstance(kind, type):
        return kind.unflatten(children)
    if issubclass(kind, tuple):
        return kind(*children)
    items = dict(zip(keys, children, strict=True))
    return kind(items) if issubclass(kind, dict) else kind(**items)
