"""Operators by name, and what their schemas say."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _higher_order_ops
from torch.utils._python_dispatch import _disable_current_modes

_BUILTIN_NAMESPACES = ("aten", "prims")
_KNOWN_NAMESPACES = (*_BUILTIN_NAMESPACES, "dynaxla_fused")


ABSENT: set[str] = set()
"""The names under `aten` and `prims` that were asked for, and that this torch lacks."""


class _Lenient:
    """A namespace or packet of `torch.ops`, in which an op that this torch lacks is no error.

    An overload that exists is torch's own. One that does not equals no op of any graph, and gets
    no rule and no decomposition.
    """

    def __init__(self, name: str, found: Any) -> None:
        self._name, self._found = name, found

    def __getattr__(self, attribute: str) -> Any:
        name, found = f"{self._name}.{attribute}", getattr(self._found, attribute, None)
        if found is None:
            if attribute.startswith("__"):
                raise AttributeError(name)
            ABSENT.add(name)
        value = found if isinstance(found, OpOverload) else _Lenient(name, found)
        setattr(self, attribute, value)
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._found is None:
            raise AttributeError(f"torch {torch.__version__} has no op {self._name}")
        return self._found(*args, **kwargs)


aten: Any = _Lenient("aten", torch.ops.aten)
prims: Any = _Lenient("prims", torch.ops.prims)


@dataclass(frozen=True)
class Parameter:
    name: str
    keyword_only: bool
    default: Any
    is_operand: bool
    """A tensor or a Scalar, as opposed to a flag, a size or a name."""
    is_size: bool = False
    """One or more SymInts."""

    @property
    def is_range_checked(self) -> bool:
        """Eager may refuse a number that overflows the dtype. The main operands just wrap."""
        return self.is_operand and self.name not in ("self", "other")


def _holds_sizes(type_: Any) -> bool:
    return type_.kind() == "SymIntType" or any(map(_holds_sizes, type_.containedTypes()))


class Operator:
    """Something that a graph calls: an ATen op, a higher-order op or a Python function.

    This holds what the schema says. To ask what the op does, use `ir.traits`.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        schema = function._schema if isinstance(function, OpOverload) else None
        self.is_python = not isinstance(function, OpOverload | HigherOrderOperator)
        self.namespace = "" if self.is_python else name.partition(".")[0]
        self.packet = name if schema is None else name.rpartition(".")[0]
        """The name without the overload, as in ``aten.add``."""
        self.is_builtin = self.namespace in _BUILTIN_NAMESPACES
        self.returns_alias = getattr(function, "is_view", False) is True
        self.is_seeded = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
        self.returns_nothing = schema is not None and not schema.returns
        self.is_pointwise = torch.Tag.pointwise in getattr(function, "tags", ())
        arguments = schema.arguments if schema else []
        self.takes_a_list = bool(arguments) and str(arguments[0].type) == "List[Tensor]"
        """Of tensors, as its first argument, as each ``_foreach`` op does."""
        self.parameters = [
            Parameter(
                a.name,
                a.kwarg_only,
                a.default_value,
                str(a.type) in ("Tensor", "number", "Optional[Tensor]", "Optional[number]"),
                _holds_sizes(a.real_type),
            )
            for a in arguments
        ]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]

    def bind(self, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument of the schema by name, in order and with defaults filled in."""
        given = dict(zip((p.name for p in self.parameters), args, strict=False)) | kwargs
        return {p.name: given.get(p.name, p.default) for p in self.parameters}

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


@functools.cache
def operator_of(function: Callable[..., Any]) -> Operator:
    if isinstance(function, OpOverload):
        return Operator(str(function), function)
    if isinstance(function, HigherOrderOperator):
        return Operator(f"higher_order.{function.name()}", function)
    module = getattr(function, "__module__", None)
    return Operator(f"{module}:{getattr(function, '__name__', function)}", function)


def written_arguments(function: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that a schema says are written, if `function` is an op or a packet of one op."""
    if isinstance(function, OpOverloadPacket) and function.overloads() == ["default"]:
        function = function.default
    if not isinstance(function, OpOverload):
        return []
    op = operator_of(function)
    return [op.bind(args, kwargs)[name] for name in op.written]


def named(name: str) -> Operator:
    """The operator whose `name` this is."""
    if ":" in name:
        module, attribute = name.split(":")
        return operator_of(getattr(importlib.import_module(module), attribute))
    namespace, *path = name.split(".")
    if namespace == "higher_order":
        return operator_of(_higher_order_ops[path[0]])
    return operator_of(functools.reduce(getattr, [namespace, *path], torch.ops))


def is_operator(candidate: object) -> bool:
    return isinstance(candidate, OpOverload | HigherOrderOperator)


def is_custom(target: object) -> bool:
    """Whether it is an overload or a packet from outside ATen and dynaxla."""
    if isinstance(target, OpOverloadPacket):
        target = getattr(target, target.overloads()[0])
    return isinstance(target, OpOverload) and target.namespace not in _KNOWN_NAMESPACES


def overloads(op: Any) -> list[Any]:
    """`op` itself, or all overloads of a packet that write to no argument."""
    if isinstance(op, _Lenient):
        return [] if op._found is None else overloads(op._found)
    if not isinstance(op, OpOverloadPacket):
        return [op]
    return [
        overload
        for overload in (getattr(op, name) for name in op.overloads())
        if not overload._schema.is_mutable and torch._C._dispatch_has_kernel(overload.name())
    ]


def torch_decompositions(ops: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """torch's own decompositions of the given ops or packets."""
    from torch._decomp import get_decompositions

    return dict(get_decompositions([overload for op in ops for overload in overloads(op)]))


@functools.cache
def angle_reads_sign_bit() -> bool:
    """Whether the angle of -0.0 is pi, as in newer versions of torch, or 0."""
    with _disable_current_modes():
        return bool(torch.tensor(-0.0, dtype=torch.float32, device="cpu").angle())


def resolve(op: Any) -> Any:
    """The overload or packet for a `custom_op`, or a name such as ``lib::op``; else None."""
    if isinstance(op, str):
        path = op.removeprefix("torch.ops.").replace("::", ".").split(".")
        op = torch.ops
        for name in path:
            op = getattr(op, name, None)
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, OpOverload | OpOverloadPacket) else None
