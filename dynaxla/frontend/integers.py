"""Leave to Python the arithmetic on ints that XLA's int64 would get wrong.

Sums and products are right in int64 whenever their result fits, which `ir.integer_limits` checks.
A quotient, a remainder or a maximum is not: its operands may have wrapped, or its divisor be zero.
Such a term becomes a symbol of its own, which a host step computes before XLA runs. Ordinary
arithmetic on the sizes of tensors stays as it is.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

from dynaxla.compat.operators import operator_of
from dynaxla.ir import sizes
from dynaxla.ir.plan import (
    Graph,
    Node,
    Place,
    Plan,
    SymbolInfo,
    TensorType,
    Var,
    map_leaves,
    samples_of,
)
from dynaxla.ir.sizes import Call, Dim, Size, Symbol, calls_in

_COMPUTED_IN_XLA = ("floordiv", "mod", "max", "min")
# A factor this large comes from a hash, never from a shape.
_HUGE_FACTOR = 2**31


def _variables(graph: Graph) -> Iterator[Var]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from node.results
        for body in node.subgraphs():
            yield from _variables(body)


def _has_huge_factor(call: Call) -> bool:
    terms = [term for arg in call.args if isinstance(arg, Size) for term in arg.terms.items()]
    constants = [arg for arg in call.args if isinstance(arg, int)]
    constants += [scale for atoms, scale in terms if not atoms]
    if any(abs(constant) >= 2**63 for constant in constants):
        return True
    return any(abs(scale) >= _HUGE_FACTOR for atoms, scale in terms if atoms)


def _may_divide_by_zero(call: Call) -> bool:
    low, high = sizes.bounds(call.args[-1])
    return call.function in ("floordiv", "mod") and low <= 0 <= high


class _Hoister:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        types = [var.type for var in _variables(plan.graph) if isinstance(var.type, TensorType)]
        lengths = {repr(n): n for t in types for n in t.shape if isinstance(n, Size)}.values()
        self.in_shapes = set(calls_in(*lengths))
        atoms = (atom for length in lengths for atoms in length.terms for atom in atoms)
        self.tensor_sizes = {atom.name for atom in atoms if isinstance(atom, Symbol)}
        self.replaced: dict[Call, Size] = {}
        self.waiting: list[Node] = []
        self.source = ""

    def _belongs_on_host(self, call: Call, term: Size) -> bool:
        calls = list(calls_in(term))
        if call in self.in_shapes:
            # A symbol of its own would get a bucket of its own.
            return any(map(_has_huge_factor, calls)) and sizes.bounds(term)[0] >= 0
        return not sizes.symbols_of(term) <= self.tensor_sizes or any(
            c.function not in _COMPUTED_IN_XLA or _has_huge_factor(c) or _may_divide_by_zero(c)
            for c in calls
        )

    def _new_symbol(self, term: Size) -> Size:
        plan, name, (lower, upper) = self.plan, f"h{len(self.replaced)}", sizes.bounds(term)
        var, parts = plan.new_var(int), {s: plan.symbols[s] for s in sizes.symbols_of(term)}
        step = Node(operator_of(operator.pos), [term], {}, [var], source=self.source)
        step.place = Place.HOST
        self.waiting.append(step)
        sample = int(max(lower, min(upper, 1)))
        with contextlib.suppress(ArithmeticError, ValueError):
            sample = sizes.substitute(term, samples_of(parts))
        unbacked = any(info.unbacked for info in parts.values())
        origin = f"an integer computed at {self.source}" if self.source else "a computed integer"
        plan.symbols[name] = SymbolInfo(var, lower, upper, unbacked, sample, origin)
        return sizes.symbol(name, lower, upper)

    def _atom(self, atom: Symbol | Call) -> Size:
        term = Size({(atom,): 1})
        if isinstance(atom, Symbol):
            return term
        if atom not in self.replaced:
            on_host = self._belongs_on_host(atom, term)
            self.replaced[atom] = self._new_symbol(term) if on_host else term
        return self.replaced[atom]

    def argument(self, argument: Any) -> Any:
        if isinstance(argument, Graph):
            self.retype(argument.inputs)
            for node in argument.nodes:
                self.rewrite(node)
            argument.outputs = map_leaves(self.argument, argument.outputs)
        if not any(calls_in(argument)):
            return argument
        total: Dim = 0
        for atoms, scale in argument.terms.items():
            total += scale * sizes.numel(map(self._atom, atoms))
        return total

    def retype(self, variables: Any) -> None:
        for var in variables:
            type_ = var.type
            if isinstance(type_, TensorType):
                parts = {"shape": type_.shape, "strides": type_.strides, "offset": type_.offset}
                if any(calls_in(*type_.shape, *(type_.strides or ()), type_.offset)):
                    var.type = dataclasses.replace(type_, **map_leaves(self.argument, parts))

    def rewrite(self, node: Node) -> None:
        self.source = node.source
        if not node.op.is_python:
            node.args, node.kwargs = map_leaves(self.argument, (node.args, node.kwargs))
        self.retype(node.results)

    def take_ready(self, defined: set[Var]) -> list[Node]:
        """The new host steps whose operands are known by now."""
        ready = [step for step in self.waiting if defined.issuperset(self.plan.needs(step))]
        self.waiting = [step for step in self.waiting if step not in ready]
        return ready


def compute_on_host(plan: Plan) -> None:
    if not plan.symbols:
        return
    hoister, defined, nodes = _Hoister(plan), set(plan.graph.inputs), []
    hoister.retype(plan.graph.inputs)
    for node in plan.graph.nodes:
        hoister.rewrite(node)
        nodes += [*hoister.take_ready(defined), node]
        defined.update(node.results)
    plan.graph.nodes = nodes + hoister.take_ready(defined)
