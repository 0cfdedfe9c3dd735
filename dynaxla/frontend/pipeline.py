"""The rewrites of FX graphs, in order."""

from torch.fx import GraphModule

from dynaxla.compat import aot
from dynaxla.frontend import (
    flex_attention,
    floats,
    losses,
    recurrent,
    returned_views,
    saved_layouts,
)
from dynaxla.options import Options


def rewrite_dynamo_graph(module: GraphModule, options: Options, is_on_mesh: bool) -> None:
    """In place, before autograd sees it."""
    if not options.mesh and not is_on_mesh:
        # The fused loss's chunks would cut across the shards of a batch.
        losses.fuse(module)
    floats.make_operands(module, options)
    flex_attention.expand(module)
    recurrent.make_loops(module)


def rewrite_forward(module: GraphModule, options: Options) -> None:
    """In place, just before it is imported."""
    if options.functionalize:
        returned_views.take_from_inputs(module, list(aot.views_of_written_inputs(module)))


def rewrite_saved(
    forward: GraphModule, backward: GraphModule, returned: int, options: Options
) -> None:
    """Rewrite what `forward` saves for `backward`: its outputs after the first `returned`."""
    if options.functionalize:
        saved_layouts.keep_channels_last(forward, backward, returned)
