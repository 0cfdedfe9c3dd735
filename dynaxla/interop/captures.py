"""Notice that a function has been edited, or that something which it reads has changed.

This decides only when to trace again. The disk cache's key is the lowered module itself. The walk
runs none of the user's code: of a property, it follows what the getter's code can read.
"""

import argparse
import array
import collections
import contextlib
import contextvars
import functools
import hashlib
import operator
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Hashable, Mapping, MappingView
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from dynaxla.compat import captured
from dynaxla.interop import bytecode

LITERALS = (bool, int, float, complex, str, bytes, type(None), np.generic)

_LIBRARIES = {"jax", "jaxlib", "numpy", "scipy", "torch", "dynaxla", *sys.stdlib_module_names}
_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap, collections.UserDict)
_LISTS: Any = (tuple, list, set, frozenset, collections.deque, collections.UserList, MappingView)
_MODULE_LISTS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod | classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType | types.MethodWrapperType: ("__name__", "__self__"),
    slice | range: ("start", "stop", "step"),
}
# Python calls special methods that no code names. These have no part in computing a value.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_HOUSEKEEPING = {*_CONSTRUCTORS, "__repr__", "__str__", "__eq__", "__hash__", "__setattr__"}
_HOUSEKEEPING |= {"__delattr__", "__getstate__", "__setstate__", "__reduce__", "__replace__"}
# A tensor that requires a gradient gives up its values only through one of these.
_READ_A_PARAMETER = {"detach", "data", "numpy", "item", "tolist", "float"}


class _Same:
    """Equal for one object only, which it keeps alive so that its id is not given to another."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _Attributes(NamedTuple):
    """One namespace of an object, a class or a module."""

    values: Mapping[str, Any]
    is_data: bool
    """Reflection may read any of them. Not so in a logger or an installed class."""
    is_all_read: bool
    """A library reads them, whose code is not walked."""
    visited: set[str]


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    is_module = isinstance(module, types.ModuleType)
    return is_module and (file.startswith(_INSTALLED) or _is_library(module.__name__))


def _slots(value: Any) -> dict[str, Any]:
    found = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


class _Walk:
    """Over all that a value, or the code in it, can read."""

    def __init__(self, root: Any) -> None:
        self.facts: list[Any] = []
        self.seen: dict[int, tuple[int, Any]] = {}
        self.holders: set[int] = set()
        """The ids of the cells, modules and classes through which values were reached."""
        self.names = dict.fromkeys(["keys"])  # Which `**mapping` calls.
        self.reflects = False
        """Some code reads attributes that it does not name, so all of them count."""
        self._strings: list[str] = []
        self._namespaces: list[_Attributes] = []
        self._tensors: list[torch.Tensor] = []
        self._visit(root)
        self._follow_attributes()
        reads_parameters = not _READ_A_PARAMETER.isdisjoint(self.names)
        for tensor in self._tensors:
            if reads_parameters or not tensor.requires_grad:
                self.facts.append(captured.digest(tensor))
        if "environ" in self.names or "getenv" in self.names:
            self.facts += [os.environ.get(s) for s in self._strings if s.isidentifier()]

    def _visit(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, LITERALS):
                self.facts.append((type(value), repr(value)))
                self._strings += [value] if isinstance(value, str) else []
            elif id(value) in self.seen:
                self.facts.append(self.seen[id(value)][0])
            else:
                self.seen[id(value)] = len(self.seen), value
                self._enter(value)

    def _enter(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType):
            self.facts.append(_Same(value))
            return self._watch({} if _is_installed(value) else vars(value))
        for kind, parts in _WRAPPERS.items():
            if isinstance(value, kind):
                self.reflects |= getattr(value, "__name__", "") in bytecode.REFLECTION
                return self._visit(type(value), *(getattr(value, part) for part in parts))
        if isinstance(value, np.ndarray | array.array | bytearray | memoryview):
            self._array(np.asarray(value))
        elif isinstance(value, _LISTS + _MAPPINGS):
            self.facts.append((type(value), len(value)))
            self._visit(*value, *(value.values() if isinstance(value, _MAPPINGS) else ()))
        else:
            self.facts.append(_Same(value))
        if isinstance(value, type):
            self._class(value)
            for base in (base for base in value.__mro__ if not _is_library(base.__module__)):
                self._visit(*map(vars(base).get, _CONSTRUCTORS))
        elif type(value) not in (tuple, list, dict, np.ndarray):
            self._instance(value)

    def _array(self, values: np.ndarray) -> None:
        self.facts.append((values.dtype, values.shape))
        if values.dtype.hasobject:
            self._visit(values.tolist())
        else:
            self.facts.append(hashlib.sha256(values.tobytes()).digest())

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if _is_library(scope.get("__name__")):
            self.facts.append(_Same(function))
            self.reflects |= function.__name__ in bytecode.REFLECTION
            self._visit(getattr(function, "__wrapped__", None))
            return
        reads = bytecode.reads(code)
        self.facts += [code, id(scope)]
        self.names |= dict.fromkeys(reads.names)
        self._strings += reads.strings
        self.reflects |= not all(_is_installed(scope.get(name)) for name in reads.reflected)
        self._watch(vars(function), is_data=False)
        self._visit(function.__defaults__, function.__kwdefaults__)
        self.holders.update(map(id, (sys.modules.get(scope.get("__name__", "")), scope)))
        for cell in function.__closure__ or ():
            self.holders.add(id(cell))
            with contextlib.suppress(ValueError):  # An empty cell.
                self._visit(cell.cell_contents)
        if not code.co_filename.startswith(_INSTALLED):
            names = reads.names + reads.strings * ("globals" in reads.names)
            self._visit(*(scope[name] for name in names if name in scope))
            self._visit(*map(sys.modules.get, reads.imports))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if id(base) not in self.holders and not _is_library(base.__module__):
                self.holders.add(id(base))
                self._watch(vars(base), is_data=not _is_installed(sys.modules.get(base.__module__)))
                for name, method in list(vars(base).items()):
                    is_special = name.startswith("__") and name not in _HOUSEKEEPING
                    if is_special and callable(method) and not isinstance(method, type):
                        self._visit(method)

    def _instance(self, value: Any) -> None:
        kind, own = type(value), getattr(value, "__dict__", {})
        is_library = _is_library(kind.__module__)
        self._class(kind)
        self.reflects |= isinstance(value, operator.attrgetter | operator.methodcaller)
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
        elif isinstance(value, contextvars.ContextVar):
            self._visit(value.get(None))
        elif isinstance(value, weakref.ref):
            self._visit(value())
        elif isinstance(value, torch.nn.Module):
            self._visit(*(value.children() if isinstance(value, _MODULE_LISTS) else ()))
            return self._watch(captured.attributes(value))
        elif is_library and callable(value):
            # Such as the result of `jax.jit` or `jax.custom_vjp`.
            self._visit(*filter(callable, own.values()))
        is_data = not is_library or isinstance(value, argparse.Namespace | types.SimpleNamespace)
        is_numeric = kind.__module__.startswith(("numpy.", "scipy."))
        is_pytree = not is_library and jax.tree_util.is_tree_node(kind)
        self._watch({**own, **_slots(value)}, is_data, is_numeric or is_pytree)

    def _watch(
        self, values: Mapping[str, Any], is_data: bool = True, all_read: bool = False
    ) -> None:
        if values:
            self._namespaces.append(_Attributes(values, is_data, all_read, set()))

    def _follow_attributes(self) -> None:
        """Only an attribute that some code can read matters. Each may bring more code."""
        count = -1
        while count < (count := len(self.facts)):
            for values, is_data, is_all_read, visited in self._namespaces:
                is_all_read |= is_data and self.reflects
                for name in [name for name in list(values) if name not in visited]:
                    if name in self.names or (is_all_read and not str(name).startswith("__")):
                        visited.add(name)
                        self._visit(name, values[name])


def snapshot(value: Any) -> Hashable:
    """Equal for two functions with the same code, which see equal constants."""
    return tuple(_Walk(value).facts)


def _addresses(value: Any) -> tuple[int, int]:
    """Where the memory of a tensor or an array starts and ends."""
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return 0, 0
    storage = value.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def is_about_to_change(value: Any) -> bool:
    """Whether the graph that Dynamo is tracing has written to something that `value` reads."""
    walk = _Walk(value)
    for start, end in map(_addresses, captured.written_inputs()):
        read = (_addresses(seen) for _, seen in walk.seen.values())
        if any(max(start, first) < min(end, last) for first, last in read):
            return True
    return captured.has_pending_write(walk.seen.keys() | walk.holders, walk.names, walk.reflects)
