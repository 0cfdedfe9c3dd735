"""Apply the table to nodes, one after another."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import Graph, Node, TensorType, Var, leaves, map_leaves
from dynaxla.ir.sizes import Dim, Shape, Size
from dynaxla.lowering import bool_bytes, float8
from dynaxla.lowering.promotion import HLO_TYPES, NUMBER_TYPES, cast
from dynaxla.lowering.table import Op, Traced, apply_rule, rules_for


class Emitter:
    """Holds the value of each variable. `symbols` gives each symbol as an int or a padded size."""

    def __init__(self, symbols: Mapping[str, Dim]) -> None:
        self.symbols = symbols
        self.values: dict[Var, Any] = {}

    def shape(self, shape: Shape) -> Shape:
        return tuple(sizes.substitute(dim, self.symbols) for dim in shape)

    def traced(self, var: Any) -> Traced | None:
        if not isinstance(var, Var) or not isinstance(type_ := var.type, TensorType):
            return None
        require(type_.dtype in HLO_TYPES, f"XLA is not given {type_.dtype}")
        strides = None if type_.strides is None else self.shape(type_.strides)
        offset = sizes.substitute(type_.offset, self.symbols)
        return Traced(
            HLO_TYPES[type_.dtype], self.shape(type_.shape), strides, offset, type_.device
        )

    def add_argument(self, var: Var, flat: bool = False) -> hlo.Value:
        """A dense buffer for `var`, with its axes in physical order or, if `flat`, as rows."""
        main = hlo.builder().main
        if (traced := self.traced(var)) is None:
            require(var.type in NUMBER_TYPES, "an operand is neither a strided tensor nor a number")
            number = main.add_argument((), HLO_TYPES[NUMBER_TYPES[var.type]])
            number.weak = True
            return number
        stored = [traced.shape[axis] for axis in var.tensor.order]
        return main.add_argument(layout.as_rows(stored) if flat else stored, traced.dtype)

    def bind(self, var: Var, argument: hlo.Value, flat: bool = False) -> None:
        if isinstance(var.type, TensorType):
            argument = bool_bytes.normalized(argument)
        if flat:
            argument = hlo.reshape(argument, self.shape(var.tensor.shape))
        elif isinstance(var.type, TensorType):
            argument = hlo.untranspose(argument, var.type.order)
        self.values[var] = argument

    def stored(self, var: Var, flat: bool = False) -> hlo.Value:
        """`var` as a result: in memory order, with all padding at the ends of its axes."""
        if flat:
            rows = layout.as_rows(self.shape(var.tensor.shape))
            # The padding stays in the tensor's storage, which `torch.save` writes whole.
            return hlo.mask(hlo.align(hlo.reshape(self.values[var], rows), rows), [0], 0)
        value = hlo.align(self.values[var], self.shape(var.tensor.shape))
        return hlo.transpose(value, var.tensor.order)

    def emit(self, node: Node) -> None:
        rules = rules_for(node.op.name, hlo.builder().target)
        require(rules, f"{node.op.name} has no rule")
        rule = rules[0]
        require(not rule.random or node.seed is not None, "it draws numbers inside a subgraph")
        self._wait(node)
        results = [self.traced(var) for var in node.results]
        seed = self.values[node.seed].labelled(()) if node.seed else None
        op = Op(node.op, results, [self.traced(arg) for arg in node.args], seed)
        float8.require_support(node)
        if results and not rule.random and all(_is_empty(result) for result in results):
            returned: Any = [hlo.full(r.shape, 0, r.dtype) for r in results if r]
        else:
            args, kwargs = map_leaves(self._argument, (node.args, node.kwargs))
            returned = apply_rule(op, args, kwargs)
        values = list(leaves(returned)) if node.results else []
        for var, traced, value in zip(node.results, results, values, strict=True):
            self.values[var] = value if traced is None or value is None else _coerce(value, traced)

    def _wait(self, node: Node) -> None:
        awaited = [var for var in node.after if self.values.get(var) is not None]
        if awaited:
            first = [var for var in node.reads() if isinstance(var.type, TensorType)][:1]
            tied = hlo.barrier(*(self.values[var] for var in first + awaited))
            self.values.update(zip(first + awaited, tied, strict=True))

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Var):
            require(self.values.get(argument) is not None, "an operand cannot be computed in XLA")
            return self.values[argument]
        if isinstance(argument, Size):
            return sizes.substitute(argument, self.symbols)
        if isinstance(argument, torch.Tensor):
            require(argument.dtype in HLO_TYPES, f"XLA is not given {argument.dtype}")
            return hlo.constant(argument.tolist(), HLO_TYPES[argument.dtype])
        return self._subgraph(argument) if isinstance(argument, Graph) else argument

    def _subgraph(self, graph: Graph) -> Callable[..., list[Any]]:
        def call(*arguments: Any) -> list[Any]:
            self.values.update(zip(graph.inputs, arguments, strict=True))
            for node in graph.nodes:
                self.emit(node)
            return list(leaves(map_leaves(self._argument, graph.outputs)))

        return call


def _is_empty(result: Traced | None) -> bool:
    return result is not None and any(sizes.same(dim, 0) for dim in result.shape)


def _coerce(value: hlo.Value, traced: Traced) -> hlo.Value:
    """Give `value` the traced dtype and sizes, but keep its packing."""
    if value.ndim != len(traced.shape):
        raise ValueError(f"the rule returned {value} for a result of shape {list(traced.shape)}")
    pairs = zip(value.shape, traced.shape, strict=True)
    shape = [own if sizes.same(own, expected) else expected for own, expected in pairs]
    return cast(hlo.align(value, shape), traced.dtype)
