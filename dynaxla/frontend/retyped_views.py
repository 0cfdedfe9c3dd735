"""Make a returned `view(dtype)` of an input after the graph has run, and not in it.

AOTAutograd remakes each returned view from its input. Where a size changes, it starts after the
change of dtype, and so returns the input's own elements.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from dynaxla.errors import DynaxlaError
from dynaxla.frontend import aliasing
from dynaxla.frontend.aliasing import example
from dynaxla.frontend.source_lines import user_line
from dynaxla.ir.traced_types import is_strided

Compiled = Callable[..., Any]


def _is_retyped_input(output: Any) -> bool:
    if not is_strided(example(output)):
        return False
    chain = aliasing.lineage(output)
    origin = example(chain[-1])
    return chain[-1].op == "placeholder" and any(
        aliasing.name_of(n) == "view" and example(n).dtype != origin.dtype for n in chain
    )


def _check_repeatable(chain: list[fx.Node]) -> None:
    for node in chain:
        if changed := next(filter(aliasing.changes_metadata, node.users), None):
            raise DynaxlaError(
                "cannot return an input's view of another dtype, since its shape is changed in "
                f"place at {user_line(changed)}\nUse the form of that op without the underscore"
            )


def take_out(module: fx.GraphModule) -> Callable[[Compiled], Compiled]:
    """Remove such views from the outputs. The result wraps the compiled graph to return them."""
    output = module.graph.output_node()
    returned: Any = output.args[0]
    if not isinstance(returned, list | tuple) or not any(map(_is_retyped_input, returned)):
        return lambda compiled: compiled

    epilogue, kept = fx.Graph(), []
    inputs, results = epilogue.placeholder("inputs"), epilogue.placeholder("results")
    positions = {node: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}

    def fetch(node: Any) -> fx.Node:
        kept.append(node)
        return epilogue.call_function(operator.getitem, (results, len(kept) - 1))

    def repeat(view: fx.Node) -> fx.Node:
        _check_repeatable(chain := aliasing.lineage(view))
        base = chain.pop()
        made = epilogue.call_function(operator.getitem, (inputs, positions[base]))
        for step in reversed(chain):
            if not aliasing.written_by(step):  # A write returns its operand, and stays behind.
                made = epilogue.node_copy(step, lambda x: made if x is base else fetch(x))  # noqa: B023
            base = step
        return made

    epilogue.output(tuple(repeat(x) if _is_retyped_input(x) else fetch(x) for x in returned))
    output.args = (tuple(kept),)
    module.recompile()
    finish = fx.GraphModule({}, epilogue).forward
    return lambda compiled: lambda *args: finish(args, compiled(*args))
