"""Trace flex_attention as the plain ops with which eager computes it.

Its score and mask functions take scalars. Under `vmap` they become ops on all scores at once,
which XLA fuses with the softmax.
"""

from torch import fx

from dynaxla.compat import flex


def expand(module: fx.GraphModule) -> None:
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            for node in list(inner.graph.find_nodes(op="call_function", target=flex.OPERATOR)):
                with inner.graph.inserting_before(node):
                    plain = inner.graph.call_function(flex.in_plain_ops, node.args, node.kwargs)
                plain.meta = dict(node.meta)
                node.replace_all_uses_with(plain)
                inner.graph.erase_node(node)
                inner.recompile()
