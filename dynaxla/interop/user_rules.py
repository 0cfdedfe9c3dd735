"""`register_lowering`: a JAX function as the rule of a torch op."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.cache import keys
from dynaxla.compat import catalog, operators, trace_time
from dynaxla.compat.operators import Operator
from dynaxla.compiler import records
from dynaxla.errors import require
from dynaxla.frontend.decompositions import decompositions
from dynaxla.interop import functions, trees
from dynaxla.interop.call_op import listed, traced_types, type_of
from dynaxla.interop.tracing import DOUBLES, JAX_TYPES
from dynaxla.ir import traits
from dynaxla.ir.plan import map_leaves
from dynaxla.ir.sizes import Size
from dynaxla.lowering import table
from dynaxla.lowering.promotion import TORCH_TYPES
from dynaxla.portable.modules import label_of

_AS_DECORATOR: Any = object()
_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


class _JaxRule:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = [_Parameter("args", _Parameter.VAR_POSITIONAL)]
        kinds = [p.kind for p in parameters]
        self.names = {p.name for p in parameters if p.kind not in _VARIADIC}
        self.any_keyword = _Parameter.VAR_KEYWORD in kinds
        positional = sum(kind < _Parameter.VAR_POSITIONAL for kind in kinds)
        self.positional = None if _Parameter.VAR_POSITIONAL in kinds else positional

    def __str__(self) -> str:
        return f"the JAX function {label_of(self.function)}"

    def _arguments(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Those that the function takes. The others must have their defaults."""
        args, given = args[: self.positional], op.bind(args, kwargs)
        keywords = {}
        for parameter in op.parameters[len(args) :]:
            name, is_implied = parameter.name, parameter.name in table.IMPLIED
            if name in self.names or (self.any_keyword and not is_implied):
                keywords[name] = given[name]
            elif not is_implied:
                require(given[name] == parameter.default, f"{self} does not take {name}")
        return args, keywords

    def __call__(self, op: table.Op, /, *args: Any, **kwargs: Any) -> Any:
        if args and not op.operands:
            # Another op's rule calls this one as a helper, and that op must keep its meaning.
            return NotImplemented
        wanted = traced_types(op)
        dtypes = {t.dtype for t in wanted} | {TORCH_TYPES[x.dtype] for x in op.operands if x}
        convert = functools.partial(_for_jax, has_doubles=not dtypes.isdisjoint(DOUBLES))
        arguments = map_leaves(convert, self._arguments(op.operator, args, kwargs))
        skeleton, operands, constants = trees.split(arguments, lambda x: isinstance(x, hlo.Value))
        bound = functions.bind(self.function, skeleton, constants)
        types = tuple(map(type_of, operands))
        trace = bound.trace(types)
        if trace.results != wanted and not trace.x64 and any(t.dtype.itemsize > 4 for t in wanted):
            trace = bound.trace_with(types, x64=True)
        if trace.results != wanted:
            raise ValueError(
                f"{self} returns {listed(trace.results)} for {op.operator.name}, "
                f"whose result torch traced as {listed(wanted)}"
            )
        results = iter(trace.emit(operands))
        return [result and next(results) for result in op.results]


def _for_jax(argument: Any, has_doubles: bool) -> Any:
    if isinstance(argument, hlo.Value) and argument.weak and argument.dtype is hlo.f64:
        number = hlo.convert(argument.labelled(()), hlo.f64 if has_doubles else hlo.f32)
        number.weak = True
        return number
    if isinstance(argument, torch.dtype):
        return JAX_TYPES.get(argument, argument)
    if isinstance(argument, torch.device | torch.layout | torch.memory_format):
        return str(argument)
    return int(argument) if isinstance(argument, Size) else argument


def _objection(op: Operator) -> str:
    found = traits.of(op)
    if found.mutating:
        return "it writes to an argument; give the rule to the op that returns a new tensor"
    if found.view or found.host or found.collective:
        return "it computes no new tensor on its own"
    if found.random:
        return "it draws from torch's generator, which a JAX function cannot"
    if catalog.is_composite(op.function) and op.name not in table.RULES:
        return "torch rewrites it into other ops before a backend sees it; give those the rules"
    return ""


def _operators(op: Any) -> list[Operator]:
    if (resolved := operators.resolve(op)) is None:
        raise TypeError(f"{op!r} is not an op such as torch.ops.aten.sin, or a custom_op")
    found = [operators.operator_of(overload) for overload in operators.overloads(resolved)]
    if usable := [each for each in found if not _objection(each)]:
        return usable
    reason = _objection(found[0]) if found else "it writes to an argument"
    raise ValueError(f"{resolved} cannot have a JAX function as its rule: {reason}")


def _ops_in(graph: records.GraphRecord) -> set[str]:
    plans = list(graph.plans.values())
    nodes = [node for plan in plans for each in plan.segments for node in each.segment.nodes]
    return {*keys.op_names([*nodes, *(node for plan in plans for node in plan.other_steps)])}


def _guard_rules(graph: records.GraphRecord) -> None:
    """A backward graph that is not planned yet may come to use any rule."""
    used, may_use_any = _ops_in(graph), len(graph.plans) == 1 and torch.is_grad_enabled()
    for name, found in table.USER_RULES.items():
        if isinstance(found.function, _JaxRule) and (may_use_any or name in used):
            _guard(name, found.function)


def _guard(name: str, rule: _JaxRule) -> None:
    version = functions.version_of(rule.function)
    trace_time.add_guard(
        lambda: functions.version_of(rule.function) == version,
        f"{rule}, the rule of {name}, is unchanged, as is all that it reads",
    )


records.before_guards.append(_guard_rules)


def _forget_graphs(names: set[str]) -> None:
    """Those that use these ops; all, if one is decomposed and so appears in no graph."""
    was_decomposed = not names.isdisjoint(map(str, decompositions()))
    for graph in list(records.live):
        if graph.frame.code and (was_decomposed or names & _ops_in(graph)):
            trace_time.forget(graph.frame.code)


def register_lowering(op: Any, function: Callable[..., Any] | None = _AS_DECORATOR) -> Any:
    """Make a JAX function the rule of `op`, in place of any other. None takes it back.

    `op` is a `torch.library` op or an ATen op. The function gets the op's arguments, with arrays
    for tensors, and returns arrays of the shapes and dtypes that torch traces for the op.
    """
    found = _operators(op)
    if function is _AS_DECORATOR:
        return functools.partial(register_lowering, op)
    if function is not None and not callable(function):
        raise TypeError(f"the rule of {op} must be a function, not {type(function).__name__}")
    _forget_graphs({each.name for each in found})
    for each in found:
        if function is None:
            table.USER_RULES.pop(each.name, None)
            continue
        rule = _JaxRule(function)
        # A plan depends on the rule's signature only. An executable's key holds its module.
        fingerprint = f"{rule} {rule.positional} {sorted(rule.names)} {rule.any_keyword}"
        keywords = frozenset(parameter.name for parameter in each.parameters)
        table.EVER_REPLACED.add(each.name)
        table.USER_RULES[each.name] = table.Rule(rule, keywords, False, fingerprint)
    return function
