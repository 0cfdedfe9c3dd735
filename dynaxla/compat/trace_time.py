"""Run Python while Dynamo traces, and add guards of our own."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, PyExprCSEPass, _get_closure_vars, install_guard
from torch._dynamo.source import (
    GlobalSource,
    GlobalStateSource,
    NumpyTensorSource,
    is_constant_source,
)
from torch._dynamo.symbolic_convert import tls
from torch._guards import Guard, GuardSource
from torch.fx import Node

from dynaxla.compat.tensors import has_memory


def _reader(paths: Iterable[str], **known: Any) -> Callable[[Any, Any], tuple[Any, ...]]:
    """From a frame's locals and globals to the objects that Dynamo's sources name by `paths`."""
    listed = "".join(f"{path}, " for path in paths)
    # The paths to a model's weights have most of their steps in common.
    (shared := PyExprCSEPass()).count([f"({listed})"])
    steps, result = shared.replace(f"({listed})")
    scope = {**_get_closure_vars(), **known}
    exec("\n    ".join(["def read(L, G):", *steps, f"return {result}"]), scope)
    return scope["read"]


def value_at(tracer: Any, source: Any) -> Any:
    """The object that one of Dynamo's sources names in the call being traced."""
    return _reader([source.name])(tracer.output.local_scope, tracer.output.global_scope)[0]


def _guard_identity(variable: Any) -> None:
    """Dynamo guards only a function's code, which closures over other values share."""
    if variable.source is None:
        raise TypeError(f"{variable.python_type_name()} objects must be made outside the graph")
    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))


def _closure(tracer: Any, variable: Any) -> types.FunctionType:
    cells = variable.closure.items if variable.closure else ()
    contents = [_value(tracer, tracer.output.side_effects.load_cell(cell)) for cell in cells]
    function = types.FunctionType(
        variable.get_code(), variable.f_globals, closure=tuple(map(types.CellType, contents))
    )
    function.__defaults__ = variable.defaults and _value(tracer, variable.defaults)
    function.__kwdefaults__ = variable.kwdefaults and _value(tracer, variable.kwdefaults)
    return function


def _value(tracer: Any, variable: Any) -> Any:
    """The Python object that `variable` stands for, with the guards that keep it so."""
    variable, value = variable.realize(), functools.partial(_value, tracer)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr(tracer.output)
    if isinstance(variable, variables.NumpyNdarrayVariable) and (source := variable.source):
        source = source.base if isinstance(source, NumpyTensorSource) else source
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        return value_at(tracer, source)
    if isinstance(variable, variables.TensorVariable):
        raise TypeError("a JAX function cannot close over a tensor; pass it as an argument")
    if type(variable) in (variables.TupleVariable, variables.ListVariable):
        return variable.python_type()(map(value, variable.items))
    if isinstance(variable, variables.ConstDictVariable) and variable.python_type() is dict:
        return {value(key.vt): value(item) for key, item in variable.items.items()}
    if isinstance(variable, variables.NestedUserFunctionVariable):
        return _closure(tracer, variable)
    if isinstance(variable, variables.UserMethodVariable):
        return types.MethodType(variable.fn, value(variable.obj))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: value(item) for name, item in variable.keywords.items()}
        return functools.partial(value(variable.func), *map(value, variable.args), **keywords)
    if isinstance(variable, variables.UserFunctionVariable) and variable.source is not None:
        _guard_identity(variable)
        return variable.fn
    if isinstance(variable, variables.UserDefinedObjectVariable):
        _guard_identity(variable)
        return variable.value
    return variable.as_python_constant()


def _variable(tracer: Any, value: Any) -> Any:
    if type(value) is tuple:
        return variables.TupleVariable([_variable(tracer, item) for item in value])
    if isinstance(value, type) and value.__module__ != "builtins":
        # Dynamo makes instances only of a class that it can find again.
        name = tracer.output.install_global_by_id("___dynaxla_class", value)
        return variables.VariableTracker.build(tracer, value, GlobalSource(name))
    return variables.VariableTracker.build(tracer, value)


def _evaluate(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function = tracer.symbolic_locals["function"].as_python_constant()
    result = function(*_value(tracer, tracer.symbolic_locals["args"]))
    tracer.symbolic_locals["result"] = _variable(tracer, result)


def while_tracing(function: Callable[..., Any], *args: Any) -> Any:
    """For code that Dynamo traces: call `function` now, and make its result a constant.

    Unlike `assume_constant_result`, this takes symbolic numbers, and guards closures.
    """
    result = None
    comptime(_evaluate)
    return result


def add_frame_guard(check: Callable[[Any, Any], bool], text: str) -> None:
    """`check` gets the frame's locals and globals, once all of Dynamo's own guards have passed."""

    def build(builder: Any, guard: Guard) -> None:
        add, scope = builder.guard_manager.root.add_epilogue_lambda_guard, builder.scope["G"]
        add(lambda local: check(local, scope), [text], None)

    install_guard(Guard(GlobalStateSource(), build))


def add_guard(holds: Callable[[], bool], text: str) -> None:
    """Have the frame being compiled be traced again once `holds` returns False."""
    add_frame_guard(lambda _locals, _globals: holds(), text)


def add_size_guard(sizes: Sequence[Any], holds: Callable[..., bool], text: str) -> None:
    """As `add_guard`; `holds` gets each call's `sizes`. None may depend on data."""
    expressions, known = [size.node.expr for size in sizes], sizes[0].node.shape_env.var_to_sources
    symbols = list(set().union(*(expression.free_symbols for expression in expressions)))
    if not all(known.get(symbol) for symbol in symbols):
        return
    read = _reader(known[symbol][0].name for symbol in symbols)

    @functools.lru_cache(maxsize=1024)
    def holds_for(values: tuple[int, ...]) -> bool:
        given = dict(zip(symbols, values, strict=True))
        return holds(*(int(expression.subs(given)) for expression in expressions))

    add_frame_guard(lambda local, scope: holds_for(read(local, scope)), text)


def _is_in_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and has_memory(value)


def _is_in_frame(argument: Any) -> bool:
    source = argument.is_tensor and argument.source
    is_passed = source and not is_constant_source(source)
    return bool(is_passed) and source.guard_source is not GuardSource.SYNTHETIC_LOCAL


def tensor_reader(
    inputs: Sequence[Node],
) -> tuple[list[Node], Callable[[Any, Any], Sequence[torch.Tensor]], Sequence[torch.Tensor]]:
    """Dynamo's inputs that have memory, how a frame guard reads them, and their values now.

    There are none without Dynamo, nor under torch's precompile, which cannot store such a guard.
    """
    output = getattr(getattr(tls, "current_tx", None), "output", None)
    if output is None or output.package is not None:
        return [], lambda local, scope: (), ()
    # Dynamo makes an attribute of the graph of a tensor whose identity it guards.
    held = {node: output.nn_modules.get(node.target) for node in inputs if node.op == "get_attr"}
    paths = {}
    for node in inputs:
        argument = node.meta.get("grapharg")
        if _is_in_memory(held.get(node)):
            paths[node] = f"held[{node.name!r}]"
        elif argument and _is_in_frame(argument) and _is_in_memory(argument.example):
            paths[node] = argument.source.name
    read = _reader(paths.values(), held={node.name: x for node, x in held.items()})
    return list(paths), read, read(output.local_scope, output.global_scope)


def forget(code: types.CodeType) -> None:
    """Drop all that Dynamo has compiled for this code."""
    torch._dynamo.eval_frame.reset_code(code)
