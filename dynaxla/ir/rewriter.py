"""Change a Plan's graph, and keep its analysis true meanwhile.

::

    def fold(rewriter, match):
        return rewriter.emit(aten.mul.Tensor, match["x"], match["a"] * match["b"])

    with Rewriter(plan) as rewriter:
        rewriter.apply(pattern, fold)
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch

from dynaxla.compat.operators import aten, operator_of
from dynaxla.ir import layout, sizes
from dynaxla.ir.analysis import Analysis
from dynaxla.ir.patterns import Match, Pattern
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var, leaves, map_leaves

Replacement = Var | Sequence[Var | None]


class Rewriter:
    """New nodes go before the `anchor`, or at the end if there is none, and take its line.

    The graph's list of nodes is replaced when the ``with`` block ends.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.analysis = Analysis(plan.graph)
        self.anchor: Node | None = None
        self._before: dict[Node | None, list[Node]] = {}
        self._erased: set[Node] = set()
        self._new: set[Node] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.plan.graph.nodes = self._in_order()

    def _in_order(self) -> list[Node]:
        def expand(nodes: Sequence[Node]) -> Iterator[Node]:
            for node in nodes:
                yield from expand(self._before.get(node, ()))
                if node not in self._erased:
                    yield node

        return list(expand([*self.plan.graph.nodes, *self._before.get(None, ())]))

    def nodes(self) -> Iterator[Node]:
        """The nodes that the graph has now, each as the anchor, unless it is erased by then."""
        for node in self._in_order():
            if node not in self._erased:
                self.anchor = node
                yield node
        self.anchor = None

    @functools.cached_property
    def infer(self) -> Callable[..., Any]:
        # It imports Dynamo and sympy, which a plan from the cache does not need.
        from dynaxla.ir.inference import TypeInference

        return TypeInference(self.plan.symbols)

    def add(self, node: Node) -> Node:
        self._before.setdefault(self.anchor, []).append(node)
        self._new.add(node)
        self.analysis.add(node)
        return node

    def emit(self, function: Any, /, *args: Any, returns: Any = None, **kwargs: Any) -> Any:
        """Add a call, and return its result, or its list of results.

        Their types are inferred, unless `returns` gives the type or the list of types.
        """
        op = operator_of(function)
        types = self.infer(op, args, kwargs) if returns is None else returns
        results = [self.plan.new_var(type_) for type_ in leaves(types)]
        node = Node(op, args, kwargs, results, isinstance(types, list | tuple))
        if self.anchor:
            node.source, node.rematerialized = self.anchor.source, self.anchor.rematerialized
        self.add(node)
        return list(results) if node.returns_many else results[0]

    def host(self, function: Any, *args: Any) -> Var:
        """Add a host step that computes an int."""
        result = self.plan.new_var(int)
        self.add(Node(operator_of(function), args, {}, [result], place=Place.HOST))
        return result

    def update(self, node: Node, **fields: Any) -> None:
        self.analysis.remove(node)
        for name, value in fields.items():
            setattr(node, name, value)
        self.analysis.add(node)

    def erase(self, node: Node) -> None:
        self.analysis.remove(node)
        self._erased.add(node)

    def replace_uses(self, old: Var, new: Var) -> None:
        """Have every node read `new` in place of `old`. The graph's outputs stay as they are."""
        for user in self.analysis.users(old):
            before = user.args, user.kwargs, user.seed
            args, kwargs, seed = map_leaves(lambda leaf: new if leaf is old else leaf, before)
            self.update(user, args=args, kwargs=kwargs, seed=seed)

    def replace(self, node: Node, replacement: Replacement) -> None:
        """Erase `node`, and compute its results from these; None stands for an unused one.

        The results keep their variables, and so their strides, and gain no alias. That may take a
        copy, which costs nothing within an XLA segment. The replacements are consumed.
        """
        values = [replacement] if isinstance(replacement, Var) else list(replacement)
        self.erase(node)
        self.anchor = node
        for old, new in zip(node.results, values, strict=True):
            if new is None:
                if self.analysis.is_used(old):
                    raise ValueError(f"{old}, a result of {node.describe()}, is still used")
                continue
            if not _same_values(old.tensor, new.tensor):
                raise TypeError(f"{new.type} cannot replace {old.type} in {node.describe()}")
            if values.count(new) > 1 or not self._can_become(new, old):
                new = self._copy(new, old.tensor)
            producer = self.analysis.producer(new)
            assert producer is not None
            self.update(producer, results=[old if v is new else v for v in producer.results])

    def _can_become(self, new: Var, old: Var) -> bool:
        producer = self.analysis.producer(new)
        if producer is None or producer not in self._new or self.analysis.is_used(new):
            return False
        return self.analysis.storage(new) is new and _same_layout(old.tensor, new.tensor)

    def _copy(self, var: Var, like: TensorType) -> Var:
        if like.strides is None or layout.is_dense(like.shape, like.strides, equal=sizes.same):
            row_major = torch.contiguous_format
            return self.emit(aten.clone.default, var, memory_format=row_major, returns=like)
        placed = {"dtype": like.dtype, "device": torch.device(like.device), "returns": like}
        empty = self.emit(aten.empty_strided.default, like.shape, like.strides, **placed)
        return self.emit(aten.copy.default, empty, var, returns=like)

    def apply(self, pattern: Pattern, build: Callable[[Self, Match], Replacement | None]) -> int:
        """Replace each match by what `build` returns, and count them. None declines a match.

        To decline, `build` must not have emitted anything with an effect.
        """
        count = 0
        for node in self.nodes():
            match = pattern.match(node, self.analysis)
            if match and (replacement := build(self, match)) is not None:
                self.replace(node, replacement)
                # Erase dead producers now, or they would count as users in the next match.
                for producer in match.nodes[1:]:
                    unused = not any(map(self.analysis.is_used, producer.results))
                    if unused and not producer.traits.random and producer not in self._erased:
                        self.erase(producer)
                count += 1
        return count


def _same_values(a: TensorType, b: TensorType) -> bool:
    """Sizes that differ as expressions may still be equal, as the graph's guards ensure."""
    if (a.dtype, a.device, len(a.shape)) != (b.dtype, b.device, len(b.shape)):
        return False
    return all(sizes.symbols_of(m, n) or m == n for m, n in zip(a.shape, b.shape, strict=True))


def _same_layout(a: TensorType, b: TensorType) -> bool:
    if a.strides is None or b.strides is None or not sizes.same(a.offset, b.offset):
        return False
    return sizes.same_shape(a.strides, b.strides)
