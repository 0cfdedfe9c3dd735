"""Notice that a function has been edited, or that something which it reads has changed.

This decides only when to trace again. The disk cache's key is the lowered module itself.
"""

import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

LITERALS = (bool, int, float, complex, str, bytes, type(None), np.generic)

_LIBRARIES = {"jax", "jaxlib", "numpy", "scipy", "torch", "dynaxla", *sys.stdlib_module_names}
_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_MISSING = object()


class _Same:
    """Equal for one object only, which it keeps alive so that its id is not given to another."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that it, or a function inside it, spells out."""
    inner = [n for c in code.co_consts if isinstance(c, types.CodeType) for n in _names(c)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class _Walk:
    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.seen: dict[int, tuple[int, Any]] = {}
        self.names = dict.fromkeys(["__call__"])
        self.holders: list[tuple[list[Any], set[str]]] = []
        """The namespaces of each object or module met, and the names already looked up."""

    def visit(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, LITERALS):
                self.facts.append((type(value), repr(value)))
            elif id(value) in self.seen:
                self.facts.append(self.seen[id(value)][0])
            else:
                self.seen[id(value)] = len(self.seen), value
                self._enter(value)

    def _enter(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            contents = hashlib.sha256(np.ascontiguousarray(value).tobytes()).digest()
            self.facts.append((value.dtype, value.shape, contents))
        elif isinstance(value, tuple | list | set | frozenset | dict):
            self.facts.append((type(value), len(value)))
            self.visit(*value, *(value.values() if isinstance(value, dict) else ()))
        elif isinstance(value, functools.partial):
            self.visit(value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            self.visit(value.__func__, value.__self__)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, slice | range):
            self.visit(type(value), value.start, value.stop, value.step)
        else:
            self.facts.append(_Same(value))
            self._object(value)

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if _is_library(scope.get("__name__")):
            self.facts.append(_Same(function))
            self.visit(getattr(function, "__wrapped__", None))
            return
        self.facts += [code, id(scope)]
        self.names |= dict.fromkeys(_names(code))
        self.visit(function.__defaults__, function.__kwdefaults__)
        self.visit(*map(_contents, function.__closure__ or ()))
        if not code.co_filename.startswith(_INSTALLED):
            self.visit(*(scope[name] for name in _names(code) if name in scope))

    def _object(self, value: Any) -> None:
        own = getattr(value, "__dict__", {})
        if isinstance(value, types.ModuleType):
            is_installed = (own.get("__file__") or "").startswith(_INSTALLED)
            spaces = [] if is_installed or _is_library(value.__name__) else [own]
        elif isinstance(value, type):
            spaces = [vars(base) for base in value.__mro__ if not _is_library(base.__module__)]
        elif callable(value) and _is_library(type(value).__module__):
            # Such as the result of `jax.jit` or `jax.custom_vjp`.
            self.visit(*filter(callable, own.values()))
            return
        else:
            self.visit(type(value))
            spaces = [own]
        if any(spaces):
            self.holders.append((spaces, set()))

    def follow_attributes(self) -> None:
        """Of an object, only the attributes that some code names can matter."""
        while unread := [(spaces, read) for spaces, read in self.holders if read < {*self.names}]:
            for spaces, read in unread:
                names = [name for name in self.names if name not in read]
                read.update(names)
                self.visit(*(space[name] for space in spaces for name in names if name in space))


def snapshot(value: Any) -> Hashable:
    """Equal for two functions with the same code, which see equal constants."""
    walk = _Walk()
    walk.visit(value)
    walk.follow_attributes()
    return tuple(walk.facts)
