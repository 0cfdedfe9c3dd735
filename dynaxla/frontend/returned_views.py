"""Take a returned view of a written input from the input itself.

Functionalization takes it from the input's new value, a fresh tensor. AOTAutograd then lays that
view's strides and offset over the input, whose own may be different.
"""

import operator
from collections.abc import Iterable
from typing import Any

from torch import fx

from dynaxla.compat.aot import ViewOfWrittenInput
from dynaxla.compat.operators import is_operator, operator_of
from dynaxla.ir import traits


def _is_view(node: fx.Node) -> bool:
    target: Any = node.target
    return target is operator.getitem or (
        is_operator(target) and traits.of(operator_of(target)).view
    )


def _views_between(base: fx.Node, view: fx.Node) -> list[fx.Node] | None:
    chain = []
    while view is not base:
        if not _is_view(view):
            return None
        chain.append(view)
        view = view.all_input_nodes[0]
    return chain[::-1]


def take_from_inputs(module: fx.GraphModule, views: Iterable[ViewOfWrittenInput]) -> None:
    graph, output = module.graph, module.graph.output_node()
    for position, written, new_value in views:
        returned: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        chain = _views_between(new_value, returned[position])
        if chain is None:
            continue
        view = written
        with graph.inserting_before(output):
            for step in chain:
                base, view = view, graph.node_copy(step)
                view.update_arg(0, base)
        returned[position] = view
        output.args = (tuple(returned),)
