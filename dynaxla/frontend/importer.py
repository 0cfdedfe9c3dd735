"""Read an FX graph from AOTAutograd into the Plan's own nodes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from dynaxla.compat import symbolic
from dynaxla.compat.operators import aten, is_operator, operator_of
from dynaxla.frontend.source_lines import user_line
from dynaxla.ir import sizes
from dynaxla.ir.plan import Graph, Node, Place, Plan, SymbolInfo, Var, leaves, map_leaves
from dynaxla.ir.sizes import Dim
from dynaxla.ir.traced_types import is_strided, size_of, type_of

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)
_UNBACKED_SAMPLE = 8


def import_graph(module: fx.GraphModule, name: str, input_names: Sequence[str] = ()) -> Plan:
    plan = Plan(name, Graph([], [], []))
    plan.graph = _Importer(plan, {}, defines_symbols=True).read(module, input_names)
    return plan


def _traced_value(node: fx.Node) -> Any:
    """The partitioner records no value for the ops that it wraps around a checkpointed RNG op."""
    name = getattr(node.target, "__name__", "")
    if "val" not in node.meta and name == "run_and_save_rng_state":
        parts = {user.args[1]: user.meta["val"] for user in node.users}
        return parts.get(0), parts.get(1)
    if "val" not in node.meta and name == "run_with_rng_state":
        return symbolic.trace_again(node.args[1], node.args[2:], node.kwargs)
    return node.meta.get("val")


class _Importer:
    """Reads one graph. A subgraph has its own importer, which sees the outer graph's symbols."""

    def __init__(self, plan: Plan, known: dict[str, Dim], defines_symbols: bool) -> None:
        self.plan = plan
        self.known = known
        self.defines_symbols = defines_symbols
        self.nodes: list[Node] = []
        self.values: dict[fx.Node, Any] = {}
        self.gradients: set[fx.Node] = set()
        self.samples = plan.samples

    def read(self, module: fx.GraphModule, input_names: Sequence[str] = ()) -> Graph:
        placeholders = module.graph.find_nodes(op="placeholder")
        names = input_names if len(input_names) == len(placeholders) else [""] * len(placeholders)
        inputs = self._variables([node.meta.get("val") for node in placeholders], names, "")
        self.gradients.update(node for node in placeholders if node.name.startswith("tangents"))
        self.values.update(zip(placeholders, inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                self.values[node] = self._call(node)
            elif node.op not in ("placeholder", "output"):
                raise ValueError(f"unexpected {node.op} node {node.target} after AOTAutograd")
        returned = module.graph.output_node().args[0]
        outputs = self._arguments(returned, as_sizes=not self.defines_symbols)
        many = isinstance(returned, list | tuple)
        return Graph(inputs, self.nodes, list(outputs) if many else [outputs], many)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return _Importer(self.plan, self.known, defines_symbols=False).read(value)
        if not self.defines_symbols or not isinstance(value, torch.Tensor):
            return value
        var = self.plan.new_var(type_of(value, self.known, self.samples))
        self.plan.constants[var] = value
        return var

    def _call(self, node: fx.Node) -> Any:
        traced = _traced_value(node)
        target: Any = node.target
        rematerialized = self._is_rematerialized(node)
        if target is operator.getitem:
            container, position = self._arguments(node.args, as_sizes=False)
            if isinstance(container, list | tuple):
                return container[position]
        if target in _SIZE_QUERIES and not self._has_own_sizes(node.all_input_nodes[0]):
            # A query of the tensor itself would make it a result of its segment.
            size = size_of(traced, self.known)
            if size is not None:
                return size
        if target is aten.index.Tensor:
            self._adopt_orphans(node)
        op = operator_of(target)
        # Host arithmetic sees real values: torch's expressions already assume what it asserts.
        args, kwargs = self._arguments((node.args, node.kwargs), as_sizes=not op.is_python)
        source = user_line(node)
        many = isinstance(traced, list | tuple)
        call = Node(op, args, kwargs, (), many, source, rematerialized=rematerialized)
        self.nodes.append(call)
        if traced is None and not node.users:
            return None
        flat = list(leaves(traced))
        call.results = self._variables(flat, [op.name] * len(flat), source)
        results = iter(call.results)
        return map_leaves(lambda _: next(results), traced) if many else call.results[0]

    def _is_rematerialized(self, node: fx.Node) -> bool:
        if not self.gradients.isdisjoint(node.all_input_nodes):
            self.gradients.add(node)
        policy = getattr(node.meta.get("recompute"), "name", "")
        return bool(self.gradients) and node not in self.gradients and "RECOMPUTE" in policy

    def _adopt_orphans(self, node: fx.Node) -> None:
        """Define the sizes of an `index` whose `nonzero` torch has merged with an equal one.

        Its traced shape still has the symbol of the call that was removed.
        """
        traced = [symbolic.symbol_facts(size) for size in node.meta["val"].shape]
        if all(facts is None or facts.name in self.known for facts in traced):
            return
        again = symbolic.trace_again(node.target, node.args, node.kwargs)
        for facts, size in zip(traced, again.shape, strict=True):
            if facts and (known := size_of(size, self.known)) is not None:
                self.known.setdefault(facts.name, known)

    def _has_own_sizes(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return self._has_own_sizes(node.all_input_nodes[0])
        own = node.op == "placeholder" or bool(node.meta.get("unbacked_bindings"))
        return own and self.defines_symbols

    def _arguments(self, arguments: Any, as_sizes: bool) -> Any:
        def convert(argument: Any) -> Any:
            traced = argument.meta.get("val") if isinstance(argument, fx.Node) else argument
            if isinstance(traced, torch.SymInt) and (as_sizes or traced is argument):
                size = size_of(traced, self.known)
                if size is not None:
                    return size
            if isinstance(argument, fx.Node):
                return self.values[argument]
            return operator_of(argument) if is_operator(argument) else argument

        return map_leaves(convert, arguments)

    def _variables(self, traced: Sequence[Any], names: Sequence[str], source: str) -> list[Var]:
        """Make a variable for each value, and read off the symbols that first appear in them."""
        variables = [self.plan.new_var(None, "" if source else name) for name in names]
        if self.defines_symbols:
            suffix = f" at {source}" if source else ""
            described = list(zip(traced, variables, [name + suffix for name in names], strict=True))
            origins = self._origins(described)
            for value, var, _ in described:
                self._define(value, origins, lambda var=var: var)
            for value, var, _ in described:
                if is_strided(value):
                    self._define_from_tensor(value, var, origins)
        for var, value in zip(variables, traced, strict=True):
            var.type = type_of(value, self.known, self.samples)
        return variables

    @staticmethod
    def _origins(described: Sequence[tuple[Any, Var, str]]) -> dict[str, str]:
        origins: dict[str, str] = {}
        for value, _, name in described:
            for axis, size in enumerate(value.shape if is_strided(value) else ()):
                if facts := symbolic.symbol_facts(size):
                    origins.setdefault(facts.name, f"axis {axis} of {name or 'a tensor'}")
        for value, _, name in described:
            if facts := symbolic.symbol_facts(value):
                origins.setdefault(facts.name, name or "an integer")
        return origins

    def _define_from_tensor(self, value: torch.Tensor, var: Var, origins: dict[str, str]) -> None:
        for query, numbers in (
            (aten.sym_size.int, value.shape),
            (aten.sym_stride.int, value.stride()),
        ):
            for axis, number in enumerate(numbers):
                self._define(number, origins, lambda q=query, a=axis: self._host(q, var, a))

    def _define(self, number: Any, origins: dict[str, str], read: Any) -> None:
        facts = symbolic.symbol_facts(number)
        if facts is None or facts.name in self.known:
            return
        var = read()
        if facts.shift:
            var = self._host(operator.sub, var, facts.shift)
        if facts.scale != 1:
            var = self._host(operator.floordiv, var, facts.scale)
        sample = facts.hint
        if sample is None:
            sample = int(max(facts.lower, min(facts.upper, _UNBACKED_SAMPLE)))
        origin = origins.get(facts.name, "a stride")
        self.plan.symbols[facts.name] = SymbolInfo(
            var,
            facts.lower,
            facts.upper,
            facts.hint is None,
            sample,
            origin,
            symbolic.sizes_have_changed(),
        )
        self.known[facts.name] = sizes.symbol(facts.name, facts.lower, facts.upper)
        self.samples[facts.name] = sample

    def _host(self, function: Any, *args: Any) -> Var:
        result = self.plan.new_var(int)
        self.nodes.append(Node(operator_of(function), args, {}, [result], place=Place.HOST))
        return result
