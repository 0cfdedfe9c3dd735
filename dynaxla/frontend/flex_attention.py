"""Trace flex_attention as the plain ops with which eager computes it.

Its score and mask functions take scalars. Under `vmap` they become ops on all scores at once,
which XLA fuses with the softmax.
"""

from torch import fx

from dynaxla.compat import flex
from dynaxla.frontend.aliasing import all_nodes


def expand(module: fx.GraphModule) -> None:
    for node in all_nodes(module):
        if node.target is flex.OPERATOR:
            node.target = flex.in_plain_ops
            node.graph.owning_module.recompile()  # type: ignore[union-attr]
