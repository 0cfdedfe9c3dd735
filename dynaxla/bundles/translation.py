"""Turn what torch and the Plan know of sizes into the expressions of a signature."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.expressions import Expression
from dynaxla.ir.analysis import Analysis
from dynaxla.ir.plan import Node, Plan, Var
from dynaxla.ir.size_functions import FROM_PYTHON
from dynaxla.ir.sizes import Size, Symbol


def _function(spelling: str) -> str | None:
    return FROM_PYTHON.get(spelling.lower())


def _combine(function: str, parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else [function, *parts]


class Translator:
    """`names` has the name in the signature of each of the Plan's symbols."""

    def __init__(self, plan: Plan, names: Mapping[str, str]) -> None:
        self.names = names
        self.symbols = {info.var: symbol for symbol, info in plan.symbols.items()}
        self.analysis = Analysis(plan.graph)

    def number(self, value: Any) -> Expression:
        """A constant, a size, or what the host computes from them."""
        if isinstance(value, Size):
            terms = [
                _combine("mul", [scale] * (scale != 1 or not atoms) + list(map(self._atom, atoms)))
                for atoms, scale in value.terms.items()
            ]
            return _combine("add", terms)
        if not isinstance(value, Var):
            return value
        if value in self.symbols:
            return self._name(self.symbols[value])
        producer = self.analysis.producer(value)
        assert producer is not None
        return self._host_step(producer)

    def _name(self, symbol: str) -> str:
        if symbol not in self.names:
            raise BundleError(
                "the model needs a size or a stride that the shapes of its inputs do not give; "
                "export it with contiguous examples"
            )
        return self.names[symbol]

    def _atom(self, atom: Any) -> Expression:
        if isinstance(atom, Symbol):
            return self._name(atom.name)
        return [atom.function, *map(self.number, atom.args)]

    def _host_step(self, node: Node) -> Expression:
        if node.op.name == "aten.sym_size.int":
            return self.number(node.args[0].tensor.shape[node.args[1]])
        function = _function(node.op.function.__name__) if node.op.is_python else None
        if function is None:
            raise BundleError(f"{node.describe()} runs on the host, which a bundle cannot do")
        return [function, *map(self.number, node.args)]


def guard(source: str, length: Callable[[str, int | None], Expression]) -> Expression:
    """Read one of torch's guards. `length` gives an axis of an input, or an int input itself."""

    def apply(spelling: str, *operands: ast.expr) -> Expression:
        if (function := _function(spelling)) is None:
            raise LookupError(spelling)
        return [function, *map(read, operands)]

    def input_name(node: ast.expr) -> str:
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(name)):
                return str(name)
            case ast.Subscript(holder, ast.Constant(key)):
                return f"{input_name(holder)}[{key!r}]"
            case ast.Attribute(holder, field):
                return f"{input_name(holder)}[{field!r}]"
        raise LookupError(ast.unparse(node))

    def read(node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value):
                return value
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                return length(input_name(tensor), axis)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return apply(type(op).__name__, left, right)
            case ast.BoolOp(op, values):
                return apply(type(op).__name__, *values)
            case ast.UnaryOp(op, operand):
                return apply(type(op).__name__, operand)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return apply(name, *operands)
        return length(input_name(node), None)

    try:
        return read(ast.parse(source, mode="eval").body)
    except (LookupError, SyntaxError):
        raise BundleError(f"the model assumes {source}, which a bundle cannot check") from None
