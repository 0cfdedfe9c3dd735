"""A Plan before its passes, as JSON. docs/export.md describes the format.

It holds only ATen's ops, so a later release can plan it with its own rules and kernels.
"""

import dataclasses
import json
import os
from typing import Any

import torch

from dynaxla import bounded_json, targets
from dynaxla.bundles.expressions import constant, encode_floats
from dynaxla.compat import operators
from dynaxla.ir import sizes
from dynaxla.ir.plan import Graph, Node, Plan, SymbolInfo, TensorType, Var
from dynaxla.ir.size_functions import FROM_PYTHON, FUNCTIONS
from dynaxla.ir.sizes import Size, Symbol
from dynaxla.lowering import table
from dynaxla.settings import Settings

_NUMBERS = {kind.__name__: kind for kind in (int, float, bool)}
_OF_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_NAMESPACES = ("aten", "prims", "higher_order", "quantized_decomposed")
_ARITHMETIC_MODULES = ("_operator", "builtins", "math", "torch")


class NotPlain(Exception):
    """The graph holds something that is no data, or that this process does not know."""


def foreign_rules() -> list[tuple[tuple[str, str], str]]:
    """The fingerprints of rules from outside the package, for ops that a bundle can name."""
    found = table.fingerprints().items()
    return sorted(item for item in found if item[0][0].partition(".")[0] in _NAMESPACES)


def _checked(name: str) -> str:
    """A file must not be able to name just any function."""
    module, is_python, function = name.partition(":")
    is_arithmetic = module in _ARITHMETIC_MODULES and function.lower() in FROM_PYTHON
    is_known = is_arithmetic if is_python else name.partition(".")[0] in _NAMESPACES
    if not is_known or any(name == op for op, _ in table.fingerprints()):
        raise NotPlain(name)
    return name


def _size(size: Any) -> Any:
    if not isinstance(size, Size):
        return size

    def atom(each: Any) -> Any:
        return each.name if isinstance(each, Symbol) else [each.function, *map(_size, each.args)]

    return ["add", *(["mul", scale, *map(atom, atoms)] for atoms, scale in size.terms.items())]


class _Writer:
    def __init__(self) -> None:
        self.types: dict[str, int] = {}
        self.values: dict[int, int] = {}

    def _type(self, type_: Any) -> Any:
        if not isinstance(type_, TensorType):
            return type_ and type_.__name__
        strides = type_.strides and list(map(_size, type_.strides))
        sized = {"shape": list(map(_size, type_.shape)), "strides": strides}
        dtype = str(type_.dtype).removeprefix("torch.")
        return vars(type_) | sized | {"dtype": dtype, "offset": _size(type_.offset)}

    def index(self, var: Var) -> int:
        text = json.dumps(self._type(var.type))
        self.values[var.index] = self.types.setdefault(text, len(self.types))
        return var.index

    def argument(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list | tuple):
            return list(map(self.argument, value))
        if isinstance(value, Var):
            return {"value": self.index(value)}
        if isinstance(value, Size):
            return {"size": _size(value)}
        if isinstance(value, Graph):
            return {"graph": self.graph(value)}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, _OF_TORCH):
            return {"torch": str(value).removeprefix("torch.")}
        raise NotPlain(type(value).__name__)

    def _node(self, node: Node) -> Any:
        kwargs = {name: self.argument(value) for name, value in node.kwargs.items()}
        return {
            "op": _checked(node.op.name),
            "args": self.argument(node.args),
            "kwargs": kwargs,
            "results": list(map(self.index, node.results)),
            "many": node.returns_many,
            "source": without_folders(node.source, node),
        }

    def graph(self, graph: Graph) -> Any:
        return {
            "inputs": list(map(self.index, graph.inputs)),
            "nodes": list(map(self._node, graph.nodes)),
            "outputs": self.argument(graph.outputs),
            "many": graph.returns_many,
        }


def without_folders(text: str, node: Node) -> str:
    """A bundle is shared, so its messages name source files without their folders."""
    folder = os.path.dirname(node.source.partition(".py:")[0])
    return text.replace(folder + os.sep, "") if folder else text


def dumps(plan: Plan) -> bytes:
    """Its constants become its last inputs."""
    writer = _Writer()
    graph = dataclasses.replace(plan.graph, inputs=[*plan.graph.inputs, *plan.constants])
    symbols = {
        name: [writer.index(info.var), info.lower, info.upper, info.sample]
        for name, info in plan.symbols.items()
    }
    document = {"graph": writer.graph(graph), "symbols": symbols}
    document["default_dtype"] = writer.argument(plan.settings.default_dtype)
    document["types"] = list(map(json.loads, writer.types))
    document["values"] = {str(index): type_ for index, type_ in writer.values.items()}
    return json.dumps(encode_floats(document), separators=(",", ":"), allow_nan=False).encode()


class _Reader:
    def __init__(self, document: Any, plan: Plan) -> None:
        self.document, self.plan, self.vars = document, plan, dict[int, Var]()
        self.symbols = {
            name: sizes.symbol(name, constant(lower), constant(upper))
            for name, (_, lower, upper, _) in document["symbols"].items()
        }
        self.types = list(map(self._type, document["types"]))

    def _size(self, size: Any) -> Any:
        if not isinstance(size, list):
            return self.symbols[size] if isinstance(size, str) else constant(size)
        function, parts = size[0], list(map(self._size, size[1:]))
        if function in ("add", "mul") and not any(isinstance(part, float) for part in parts):
            return FUNCTIONS[function].evaluate(*parts)
        return sizes.apply(function, *parts)

    def _type(self, spec: Any) -> Any:
        if not isinstance(spec, dict):
            return spec and _NUMBERS[spec]
        strides = None if spec["strides"] is None else tuple(map(self._size, spec["strides"]))
        dtype, shape = (
            self.argument({"torch": spec["dtype"]}),
            tuple(map(self._size, spec["shape"])),
        )
        order, offset = tuple(spec["order"]), self._size(spec["offset"])
        return TensorType(dtype, shape, targets.HOST, order, strides, offset, spec["dense"])

    def var(self, index: int) -> Var:
        if index not in self.vars:
            self.vars[index] = self.plan.new_var(self.types[self.document["values"][str(index)]])
        return self.vars[index]

    def argument(self, item: Any) -> Any:
        match item:
            case list():
                return list(map(self.argument, item))
            case {"value": index}:
                return self.var(index)
            case {"size": size}:
                return self._size(size)
            case {"graph": graph}:
                return self.graph(graph)
            case {"complex": parts}:
                return complex(*map(constant, parts))
            case {"device": _}:
                return torch.device(targets.HOST)
            case {"torch": name}:
                if not isinstance(found := vars(torch).get(name), _OF_TORCH):
                    raise NotPlain(name)
                return found
        return constant(item)

    def _node(self, spec: Any) -> Node:
        try:
            op = operators.named(_checked(spec["op"]))
        except (AttributeError, KeyError):
            raise NotPlain(spec["op"]) from None
        kwargs = {name: self.argument(value) for name, value in spec["kwargs"].items()}
        args, results = self.argument(spec["args"]), list(map(self.var, spec["results"]))
        return Node(op, args, kwargs, results, spec["many"], spec["source"])

    def graph(self, spec: Any) -> Graph:
        inputs = list(map(self.var, spec["inputs"]))
        nodes = list(map(self._node, spec["nodes"]))
        return Graph(inputs, nodes, self.argument(spec["outputs"]), spec["many"])


def loads(text: bytes, name: str, settings: Settings) -> Plan:
    document, plan = bounded_json.loads(text), Plan(name, Graph([], [], []))
    reader = _Reader(document, plan)
    plan.graph = reader.graph(document["graph"])
    default_dtype = reader.argument(document["default_dtype"])
    plan.settings = dataclasses.replace(settings, default_dtype=default_dtype)
    for symbol, (index, lower, upper, sample) in document["symbols"].items():
        limits = constant(lower), constant(upper)
        plan.symbols[symbol] = SymbolInfo(reader.var(index), *limits, False, sample, symbol)
    return plan
