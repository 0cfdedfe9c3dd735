"""Patterns that match a node and the chain of producers behind it.

``Pattern(aten.mm.default, Capture("x"), Pattern(aten.t.default, Capture("weight")))`` matches a
product with a transposed matrix, and ``match["weight"]`` is then that matrix's variable.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dynaxla.compat.operators import operator_of
from dynaxla.ir import sizes
from dynaxla.ir.analysis import Analysis
from dynaxla.ir.plan import Node, Var


@dataclass(frozen=True)
class Capture:
    """Any argument for which `where` holds. A name that is used twice means one value."""

    name: str
    where: Callable[[Any], bool] = lambda argument: True


@dataclass
class Match:
    nodes: list[Node] = field(default_factory=list)
    """Each before its producers."""
    captures: dict[str, Any] = field(default_factory=dict)

    @property
    def root(self) -> Node:
        return self.nodes[0]

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]


class Pattern:
    """A call of an overload, or of one of a tuple of overloads.

    Each argument is a `Pattern`, a `Capture`, ``...`` for anything, a literal, or a list of these.
    They are bound by the schema, with defaults filled in; those left out match anything. `named`
    captures the node itself. As an argument, a pattern stands for its first result, and
    matches only if nothing else uses the node, unless it is `shared`.
    """

    def __init__(
        self, ops: Any, /, *args: Any, named: str = "", shared: bool = False, **kwargs: Any
    ) -> None:
        self.ops = {operator_of(op) for op in (ops if isinstance(ops, tuple) else (ops,))}
        self.args, self.kwargs = args, kwargs
        self.named, self.shared = named, shared
        for op in self.ops:
            if unknown := kwargs.keys() - {parameter.name for parameter in op.parameters}:
                raise TypeError(f"{op.name} has no parameter {min(unknown)}")

    def match(self, node: Node, analysis: Analysis) -> Match | None:
        match = Match()
        if not self._matches(node, analysis, match):
            return None
        # A write in between could change what the replacement reads, or could be lost.
        touched = (var for each in match.nodes for var in (*each.reads(), *each.results))
        return None if any(map(analysis.is_mutated, touched)) else match

    def _matches(self, node: Node, analysis: Analysis, match: Match) -> bool:
        if node.op not in self.ops:
            return False
        match.nodes.append(node)
        if self.named and match.captures.setdefault(self.named, node) is not node:
            return False
        bound = node.op.bind(node.args, node.kwargs)
        given = list(bound.values()) if bound else node.args
        pairs = [
            *zip(self.args, given, strict=False),
            *((p, bound[k]) for k, p in self.kwargs.items()),
        ]
        return len(self.args) <= len(given) and all(
            _fits(pattern, argument, node, analysis, match) for pattern, argument in pairs
        )

    def _produces(self, var: Any, user: Node, analysis: Analysis, match: Match) -> bool:
        node = analysis.producer(var) if isinstance(var, Var) else None
        if node is None or var is not node.results[0]:
            return False
        private = all(analysis.is_only_user(user, result) for result in node.results)
        return (private or self.shared) and self._matches(node, analysis, match)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return a is b or sizes.same(a, b) is True


def _fits(pattern: Any, argument: Any, user: Node, analysis: Analysis, match: Match) -> bool:
    if isinstance(pattern, Pattern):
        return pattern._produces(argument, user, analysis, match)
    if isinstance(pattern, Capture):
        earlier = match.captures.setdefault(pattern.name, argument)
        return _equal(earlier, argument) and pattern.where(argument)
    if isinstance(pattern, list | tuple) and isinstance(argument, list | tuple):
        return len(pattern) == len(argument) and all(
            _fits(p, a, user, analysis, match) for p, a in zip(pattern, argument, strict=True)
        )
    return pattern is ... or _equal(pattern, argument)
