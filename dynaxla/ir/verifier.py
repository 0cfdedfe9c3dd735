"""Check what every pass may assume of a Plan, and must leave true."""

from collections import Counter
from collections.abc import Iterable

from dynaxla.ir import sizes
from dynaxla.ir.plan import Graph, Node, Place, Plan, Segment, TensorType, Var, leaves


class MalformedPlan(Exception):
    """A fault of dynaxla's, never of the user's program."""


def _require(holds: object, where: Node | str, problem: str) -> None:
    if not holds:
        raise MalformedPlan(f"{where.describe() if isinstance(where, Node) else where} {problem}")


def _require_defined(wanted: Iterable[Var], defined: set[Var], where: Node | str) -> None:
    missing = [var for var in wanted if var not in defined]
    _require(not missing, where, f"needs {missing} before they are defined")


class _Verifier:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.slots: set[int] = set()

    def define(self, variables: Iterable[Var], defined: set[Var], where: Node | str) -> None:
        for var in variables:
            _require(var.index not in self.slots, where, f"defines {var} a second time")
            _require(0 <= var.index < self.plan.slot_count, where, f"has no slot for {var}")
            self.slots.add(var.index)
            defined.add(var)
            if isinstance(type_ := var.type, TensorType):
                axes = list(range(len(type_.shape)))
                fits = sorted(type_.order) == axes and len(type_.strides or axes) == len(axes)
                _require(fits, where, f"gives {var} a layout that does not fit its shape")

    def call(self, node: Node) -> None:
        unknown = sorted(node.symbols() - self.plan.symbols.keys())
        _require(not unknown, node, f"uses the unknown symbols {unknown}")
        _require(node.returns_many or len(node.results) < 2, node, "has too many results")
        if parameters := node.op.parameters:
            positional = [p.name for p in parameters if not p.keyword_only]
            _require(len(node.args) <= len(positional), node, "has too many arguments")
            free = {p.name for p in parameters}.difference(positional[: len(node.args)])
            _require(
                node.kwargs.keys() <= free, node, "has a keyword that its schema does not take"
            )
        _require(node.traits.view or node.place is not Place.VIEW, node, "is placed as a view")
        _require(node.traits.random or not node.seed, node, "has a seed, but is not random")
        in_xla = node.place in (Place.XLA, Place.VIEW)
        _require(not (in_xla and node.traits.mutating), node, "writes in place inside XLA")

    def needs(self, node: Node) -> list[Var]:
        if node.place is not None:
            return self.plan.needs(node)
        # Before placement, leave out the symbols of a node's results: it may be what defines them.
        symbols = (self.plan.symbols[name].var for name in node.argument_symbols())
        return [*node.reads(), *node.after, *symbols]

    def graph(self, graph: Graph, defined: set[Var], is_body: bool = False) -> None:
        self.define(graph.inputs, defined, "the graph's inputs")
        has_written_back = False
        for node in graph.nodes:
            self.call(node)
            _require_defined(node.reads() if is_body else self.needs(node), defined, node)
            is_late = node.place in (Place.WRITE_BACK, Place.HOST)
            _require(is_late or not has_written_back, node, "could fail after a write-back")
            has_written_back |= node.place is Place.WRITE_BACK
            for body in node.subgraphs():
                # Several nodes may call one body.
                _Verifier(self.plan).graph(body, set(), is_body=True)
            self.define(node.results, defined, node)
        outputs = [var for var in leaves(graph.outputs) if isinstance(var, Var)]
        _require_defined(outputs, defined, "the graph's result")

    def segment(self, segment: Segment, available: set[Var]) -> None:
        symbols = [info.var for info in segment.symbols.values()]
        _require_defined([*segment.inputs, *symbols], available, segment.name)
        _require(set(segment.sizing) <= segment.symbols.keys(), segment.name, "lacks a symbol")
        inside = set(segment.inputs)
        for node in segment.nodes:
            _require(node.place in (Place.XLA, Place.VIEW), node, "is in a segment, but not in XLA")
            _require_defined(node.reads(), inside, node)
            inside.update(node.results)
        _require_defined(segment.outputs, inside, segment.name)

    def steps(self) -> None:
        plan, runs = self.plan, Counter[Node]()
        available = {*plan.graph.inputs, *plan.constants}
        for step in plan.steps:
            if isinstance(step, Segment):
                self.segment(step, available)
                available.update(step.outputs)
                runs.update(step.nodes)
            else:
                _require(step.place not in (None, Place.XLA, Place.VIEW), step, "is in no segment")
                symbols = (plan.symbols[name].var for name in step.argument_symbols())
                _require_defined([*step.reads(), *symbols], available, step)
                available.update(step.results)
                runs[step] += 1
        _require_defined(plan.output_vars(), available, "the last step")
        for node in plan.graph.nodes:
            _require(node.place is Place.VIEW or runs[node] == 1, node, f"runs {runs[node]} times")


def verify(plan: Plan) -> None:
    """Raise `MalformedPlan` at the first fault."""
    verifier, defined = _Verifier(plan), set[Var]()
    indices = [var.index for var in plan.graph.inputs]
    _require(indices == list(range(len(indices))), "the graph", "lacks inputs in its first slots")
    unknown = sizes.symbols_of(*leaves(plan.graph.outputs)) - plan.symbols.keys()
    _require(not unknown, "the graph's result", f"uses the unknown symbols {sorted(unknown)}")
    verifier.define(plan.constants, defined, "the constants")
    verifier.graph(plan.graph, defined)
    if plan.steps:
        verifier.steps()
