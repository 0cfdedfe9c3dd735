"""Make torch's symbolic numbers compute as Python's do.

torch hands them to sympy, which takes a float for a real number and regroups its sums and
products, and takes a remainder for an integer. Here such a result is an opaque function of its
operands. Guards print it as Python, and a float that is an operand computes it in float64.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from unittest.mock import patch

import sympy
import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    SymNodeVariable,
    TupleVariable,
)
from torch.fx.experimental.proxy_tensor import get_proxy_mode, handle_sym_dispatch
from torch.fx.experimental.sym_node import SymNode, to_node
from torch.utils._sympy.reference import PythonReferenceAnalysis, TensorReferenceAnalysis
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

aten = torch.ops.aten

_DIVISIONS = operator.truediv, operator.floordiv, operator.mod
_FLOATS = float, torch.SymFloat
_NUMBERS = int, torch.SymInt, *_FLOATS


class _FloatOperation(sympy.Function):
    is_real = True
    precedence = 1000  # That of an atom: it prints its own parentheses.
    python: ClassVar[Callable[[Any, Any], Any]]
    sign: ClassVar[str]

    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        return sympy.Float(cls.python(float(a), float(b))) if a.is_Number and b.is_Number else None

    def _sympystr(self, printer: Any) -> str:
        a, b = map(printer.doprint, self.args)
        return f"(({a}) {self.sign} ({b}))"

    _torch_sympystr = _sympystr


class FloatAdd(_FloatOperation):
    python, sign, _torch_handler_name = operator.add, "+", "add"


class FloatMul(_FloatOperation):
    python, sign, _torch_handler_name = operator.mul, "*", "mul"


class FloatMod(_FloatOperation):
    python, sign, _torch_handler_name = operator.mod, "%", "float_mod"


class FloatFloorDiv(_FloatOperation):
    python, sign, _torch_handler_name = operator.floordiv, "//", "float_floordiv"


def _would_regroup(*operands: Any) -> bool:
    return any(isinstance(x, sympy.Add | sympy.Mul | sympy.Pow) for x in operands)


def _is_exact_quotient(a: Any, b: Any) -> bool:
    """Whether ``floor(a / b)`` is right. torch can reason about that, where it makes a size."""
    return b.is_Number and float(b).is_integer() and all(s.is_integer for s in a.free_symbols)


_EXPRESSIONS: dict[Any, Callable[[Any, Any], Any]] = {
    operator.add: lambda a, b: FloatAdd(a, b) if _would_regroup(a, b) else None,
    operator.sub: lambda a, b: FloatAdd(a, -b) if _would_regroup(a, b) else None,
    operator.mul: lambda a, b: FloatMul(a, b) if _would_regroup(a, b) else None,
    operator.truediv: lambda a, b: None,
    operator.mod: FloatMod,
    operator.floordiv: lambda a, b: None if _is_exact_quotient(a, b) else FloatFloorDiv(a, b),
}
"""None where torch's own expression is right."""


def _arithmetic(original: Callable[..., Any], op: Any, reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        has_float = isinstance(self, _FLOATS) or isinstance(other, _FLOATS)
        if not has_float or not isinstance(other, _NUMBERS):
            return original(self, other)
        operands = (other, self) if reflected else (self, other)
        if get_proxy_mode():
            return handle_sym_dispatch(op, operands, {})  # It records the op, and calls this again.
        nodes: list[Any] = [to_node(self.node, torch.sym_float(x)) for x in operands]
        a, b = nodes
        is_known = a.hint is not None and b.hint is not None
        if op in _DIVISIONS and b.hint is not None:
            b.ne(b.wrap_float(0.0)).guard_bool("", 0)  # Python raises for a divisor of zero.
        hint = op(float(a.hint), float(b.hint)) if is_known else None
        if (expression := _EXPRESSIONS[op](a.expr, b.expr)) is None:
            return original(self, other)
        return torch.SymFloat(SymNode(expression, self.node.shape_env, float, hint))

    return method


def _round(number: Any, ndigits: Any = None) -> Any:
    """torch ignores `ndigits`. A tie goes to the even multiple."""
    if ndigits is None or ndigits >= 0:
        return number
    unit = 10 ** -int(ndigits)
    return (number + unit // 2 - 1 + number // unit % 2) // unit * unit


_call_builtin = BuiltinVariable.call_function


def _builtin(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo fails on these two when they are given a symbolic number."""
    if function.fn in (divmod, round) and len(args) == 2:
        a, b = args = [x.realize() for x in args]
        if function.fn is round and isinstance(b, SymNodeVariable):
            args = [a, ConstantVariable.create(b.evaluate_expr())]
        elif function.fn is divmod and SymNodeVariable in (type(a), type(b)):
            parts = (BuiltinVariable(op) for op in (operator.floordiv, operator.mod))
            return TupleVariable([part.call_function(tx, [a, b], {}) for part in parts])
    return _call_builtin(function, tx, args, kwargs)


_to_dtype = TensorReferenceAnalysis.to_dtype


def _int_to_float(proxy: Any, dtype: torch.dtype) -> Any:
    """torch computes an int that is about to meet a float in a float32 tensor. Widen that."""
    pending = [proxy.node]
    while pending:
        node = pending.pop()
        value = node.meta["val"]
        if torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64:
            with value.fake_mode:  # type: ignore[attr-defined]
                node.meta["val"] = value.double()
            if node.target is aten.scalar_tensor.default:
                node.update_kwarg("dtype", torch.float64)
            else:
                pending += node.all_input_nodes
    return _to_dtype(proxy, dtype)


def _floor_divide(a: Any, b: Any) -> Any:
    return aten.div.Tensor_mode(a, b, rounding_mode="floor")


def _unbounded(*_: Any) -> Any:
    return ValueRanges.unknown()


_HANDLERS: dict[type, dict[str, Any]] = {
    SymPyValueRangeAnalysis: {"float_mod": _unbounded, "float_floordiv": _unbounded},
    PythonReferenceAnalysis: {"float_mod": operator.mod, "float_floordiv": operator.floordiv},
    TensorReferenceAnalysis: {
        "float_mod": aten.remainder.Tensor,
        "float_floordiv": _floor_divide,
        "python_mod": aten.remainder.Tensor,
        "to_dtype": _int_to_float,
    },
}
"""How each of torch's interpreters of expressions evaluates ours."""


def _replacements() -> dict[tuple[type, str], Any]:
    methods: dict[tuple[type, str], Any] = {
        (torch.SymInt, "__round__"): _round,
        (BuiltinVariable, "call_function"): _builtin,
    }
    for kind in (torch.SymInt, torch.SymFloat):
        for op in _EXPRESSIONS:
            for name, reflected in ((f"__{op.__name__}__", False), (f"__r{op.__name__}__", True)):
                methods[kind, name] = _arithmetic(getattr(kind, name), op, reflected)
    for analysis, handlers in _HANDLERS.items():
        methods |= {(analysis, name): staticmethod(f) for name, f in handlers.items()}
    return methods


@contextlib.contextmanager
def as_in_python() -> Iterator[None]:
    with compile_lock, contextlib.ExitStack() as stack:
        for (kind, name), method in _replacements().items():
            stack.enter_context(patch.object(kind, name, method, create=True))
        yield
