"""Run single nodes in ATen or Python."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from dynaxla import events
from dynaxla.compat.operators import Operator
from dynaxla.ir import sizes
from dynaxla.ir.plan import Graph, Node, Place, SymbolInfo, Var, leaves
from dynaxla.ir.sizes import Size
from dynaxla.passes.freezing import of_weights
from dynaxla.runtime.operands import Slots as Slots
from dynaxla.runtime.seeded import with_own_generator
from dynaxla.runtime.weights import frozen

Step = Callable[[Slots], None]
Symbols = Mapping[str, SymbolInfo]

_COUNTERS: dict[Place | None, str] = {
    Place.FALLBACK: "fallback_ops",
    Place.REQUESTED: "fallback_ops",
    Place.DELEGATED: "delegated_ops",
}


def reader(argument: Any, symbols: Symbols) -> Callable[[Slots], Any]:
    """A function that gives the run-time value of a node's argument."""
    if isinstance(argument, Var):
        return operator.itemgetter(argument.index)
    if isinstance(argument, Size):
        indices = [(name, symbols[name].var.index) for name in sizes.symbols_of(argument)]
        return lambda slots: sizes.substitute(argument, {name: slots[i] for name, i in indices})
    if isinstance(argument, Graph):
        return _subgraph_reader(argument, symbols)
    if any(isinstance(leaf, Var | Size | Graph | Operator) for leaf in leaves(argument)):
        if isinstance(argument, Operator):
            return lambda slots: argument.function
        readers = [reader(item, symbols) for item in argument]
        if isinstance(argument, tuple):
            return lambda slots: tuple([read(slots) for read in readers])
        return lambda slots: [read(slots) for read in readers]
    return lambda slots: argument


def _subgraph_reader(graph: Graph, symbols: Symbols) -> Callable[[Slots], Any]:
    steps = [step_for(node, symbols) for node in graph.nodes]
    outputs = reader(tuple(graph.outputs) if graph.returns_many else graph.outputs[0], symbols)

    def close_over(outer: Slots) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            slots = list(outer)
            for var, argument in zip(graph.inputs, arguments, strict=True):
                slots[var.index] = argument
            for step in steps:
                step(slots)
            return outputs(slots)

        return call

    return close_over


def name_the_line(error: BaseException, node: Node) -> None:
    """Add the user's line to the message of an error, and keep its type."""
    if not node.source:
        return
    where = f"(in {node.op.name} at {node.source})"
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{where}",)
    else:
        error.add_note(where)


def step_for(node: Node, symbols: Symbols) -> Step:
    function, name = node.op.function, node.op.name
    read_args = reader(list(node.args), symbols)
    read_kwargs = [(key, reader(value, symbols)) for key, value in node.kwargs.items()]
    if function is of_weights:
        function = frozen.keeping_results([var.name for var in node.args[1:]])
        read_kwargs.append(("slots", lambda slots: slots))
    if node.seed is not None:
        function = with_own_generator(node.op)
        read_kwargs.append(("seed", reader(node.seed, symbols)))
    results = [var.index for var in node.results]
    counter = _COUNTERS.get(node.place)

    def step(slots: Slots) -> None:
        if counter:
            events.count_op(counter, name)
        try:
            returned = function(
                *read_args(slots), **{key: read(slots) for key, read in read_kwargs}
            )
        except Exception as error:
            name_the_line(error, node)
            raise
        if node.returns_many:
            for index, value in zip(results, leaves(returned), strict=True):
                slots[index] = value
        elif results:
            slots[results[0]] = returned

    return step
