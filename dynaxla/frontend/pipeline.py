"""The rewrites of FX graphs, in order."""

from torch.fx import GraphModule

from dynaxla.frontend import floats, saved_layouts
from dynaxla.options import Options


def rewrite_dynamo_graph(module: GraphModule, options: Options) -> None:
    """In place, before autograd sees it."""
    floats.make_operands(module, options)


def rewrite_saved(
    forward: GraphModule, backward: GraphModule, returned: int, options: Options
) -> None:
    """Rewrite what `forward` saves for `backward`: its outputs after the first `returned`."""
    if options.functionalize:
        saved_layouts.keep_channels_last(forward, backward, returned)
