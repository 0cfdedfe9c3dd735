"""Write a standalone script that reproduces a failed compilation or verification."""

import base64
import dataclasses
import io
import os
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import dynaxla
from dynaxla.compat.operators import Operator
from dynaxla.errors import DynaxlaError
from dynaxla.files import create_private
from dynaxla.ir import sizes
from dynaxla.ir.plan import Graph, Node, Plan, TensorType, Var
from dynaxla.options import Options

_EMBEDDED_BYTES = 1 << 20
_IMPORTS = """\
import base64
import importlib
import io
from math import ceil, floor, inf, nan, sqrt, trunc
from operator import add, floordiv, mod, mul, truediv
from pathlib import Path

import torch
"""


@dataclasses.dataclass
class Case:
    graph: Graph
    values: Mapping[str, int]
    """The value of each symbol."""
    capacities: Mapping[str, int] = dataclasses.field(default_factory=dict)
    inputs: Sequence[Any] | None = None
    """None if their values do not matter."""
    numbers: Mapping[Var, Any] = dataclasses.field(default_factory=dict)
    """Known values of variables: constants, and inputs that are sizes."""

    @staticmethod
    def of(plan: Plan) -> "Case":
        """A whole graph, at the sizes with which it was traced."""
        values = plan.samples
        numbers = {info.var: info.sample for info in plan.symbols.values()}
        return Case(plan.graph, values, numbers=numbers | plan.constants)


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in text)


def _callee(op: Operator) -> str:
    if not op.is_python:
        return f"torch.ops.{op.name}"
    return "function_" + "".join(c if c.isalnum() else "_" for c in op.name)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.functions: dict[str, str] = {}
        self.bodies = 0

    def expression(self, value: Any, indent: str) -> str:
        if isinstance(value, Var):
            return f"v{value.index}"
        if isinstance(value, list | tuple):
            items = [self.expression(item, indent) for item in value]
            if isinstance(value, list):
                return f"[{', '.join(items)}]"
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        if isinstance(value, Graph):
            self.bodies += 1
            return self.function(f"body{self.bodies}", value, indent)
        if isinstance(value, Operator):
            if value.is_python:
                self.functions[_callee(value)] = value.name
            return _callee(value)
        if isinstance(value, torch.Tensor):
            return f"torch.tensor({value.tolist()}, dtype={value.dtype}, device='{value.device}')"
        if isinstance(value, complex):
            return f"complex({value.real}, {value.imag})"
        return f"torch.device('{value}')" if isinstance(value, torch.device) else repr(value)

    def statement(self, node: Node, indent: str) -> None:
        arguments = [self.expression(value, indent) for value in node.args]
        arguments += [f"{k}={self.expression(v, indent)}" for k, v in node.kwargs.items()]
        call = f"{self.expression(node.op, indent)}({', '.join(arguments)})"
        targets = [self.expression(var, indent) for var in node.results]
        assigned = f"[{', '.join(targets)}]" if node.returns_many else "".join(targets)
        comment = f"  {_comment(node.source)}" if node.source else ""
        self.lines.append(f"{indent}{assigned}{' = ' * bool(targets)}{call}{comment}")

    def function(self, name: str, graph: Graph, indent: str, preamble: Sequence[str] = ()) -> str:
        inner = indent + "    "
        self.lines.append(f"{indent}def {name}({', '.join(f'v{v.index}' for v in graph.inputs)}):")
        self.lines += [inner + line for line in preamble]
        for node in graph.nodes:
            self.statement(node, inner)
        returned = tuple(graph.outputs) if graph.returns_many else graph.outputs[0]
        self.lines.append(f"{inner}return {self.expression(returned, inner)}")
        return name


def _made_up(var: Var, case: Case) -> str:
    if not isinstance(type_ := var.type, TensorType):
        return repr(case.numbers.get(var, var.type(1) if isinstance(var.type, type) else None))
    shape = [sizes.substitute(dim, case.values) for dim in type_.shape]
    placed = f"dtype={type_.dtype}, device='{type_.device}'"
    if type_.strides is None:
        return f"torch.zeros({shape}, {placed})"
    strides = [sizes.substitute(stride, case.values) for stride in type_.strides]
    return f"torch.empty_strided({shape}, {strides}, {placed}).zero_()"


def _inputs(case: Case, path: Path) -> str:
    if case.inputs is None:
        return "[\n" + "".join(f"    {_made_up(v, case)},\n" for v in case.graph.inputs) + "]"
    saved = io.BytesIO()
    torch.save([x.detach() if isinstance(x, torch.Tensor) else x for x in case.inputs], saved)
    if saved.tell() > _EMBEDDED_BYTES:
        with create_private(path.with_suffix(".pt")) as file:
            file.write(saved.getvalue())
        return 'torch.load(Path(__file__).with_suffix(".pt"))'
    encoded = "\n".join(textwrap.wrap(base64.b64encode(saved.getvalue()).decode(), 100))
    return f'torch.load(io.BytesIO(base64.b64decode("""\n{encoded}\n""")))'


def _script(case: Case, error: Exception, options: Options, path: Path) -> str:
    writer = _Writer()
    symbols = {name: str(value) for name, value in case.values.items()}
    marks = []
    for position, var in enumerate(case.graph.inputs):
        for axis, dim in enumerate(var.type.shape if isinstance(var.type, TensorType) else ()):
            if repr(dim) in case.capacities:
                symbols[repr(dim)] = f"v{var.index}.shape[{axis}]"
                marks.append(f"torch._dynamo.maybe_mark_dynamic(inputs[{position}], {axis})")
    preamble = [f"{name} = {value}" for name, value in symbols.items()]
    preamble += [
        f"v{var.index} = {writer.expression(value, '')}"
        for var, value in case.numbers.items()
        if var not in case.graph.inputs
    ]
    writer.function("forward", case.graph, "", preamble)
    given: dict[str, Any] = {"verify": case.inputs is not None, "cache": False}
    given |= {"random": options.random, "functionalize": options.functionalize}
    if marks:
        given["buckets"] = sorted(set(case.capacities.values()))
    functions = [
        "{} = importlib.import_module('{}').{}".format(callee, *name.split(":"))
        for callee, name in writer.functions.items()
    ]
    header = [f"Written by dynaxla {dynaxla.__version__} on torch {torch.__version__}, after:"]
    lines = [
        *map(_comment, header + str(error).splitlines()[:10]),
        _IMPORTS,
        *functions,
        "",
        *writer.lines,
        "\n",
        f"inputs = {_inputs(case, path)}",
        *marks,
        f'torch.compile(forward, backend="dynaxla", options={given})(*inputs)',
        'print("The failure did not recur.")',
    ]
    return "\n".join(lines) + "\n"


def attach(error: DynaxlaError, case: Case, options: Options) -> None:
    """Write the script if the options ask for one, and say so in the error."""
    if not options.repro_dir:
        note = "Set DYNAXLA_REPRO_DIR to a folder to get a script that reproduces this."
    else:
        try:
            os.makedirs(options.repro_dir, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".py", "repro_", options.repro_dir)
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(_script(case, error, options, Path(name)))
            note = f"This script reproduces it: {name}"
        except Exception as failure:
            note = f"No script could be written to {options.repro_dir}: {failure}"
    error.args = (f"{error}\n{note}",)
