"""Which kernel takes a call of attention, and in how many tasks."""

from dynaxla.kernels.attention import blocks, step
from dynaxla.kernels.attention.backward import Backward
from dynaxla.kernels.attention.heads import AttentionKernel, Sizes
from dynaxla.kernels.code import ceil_div
from dynaxla.kernels.formats import Format
from dynaxla.kernels.tiles import Tile

Plan = tuple[AttentionKernel, Sizes]


def forward(
    tile: Tile, format_: Format, width: int, has_mask: bool, batch_extent: int, sizes: Sizes
) -> Plan:
    """The heads that share their keys are served together, and so read them once."""
    group = sizes.heads_per_key
    rows, tasks = sizes.query_extent * group, batch_extent * sizes.heads // group
    if rows <= step.most_rows(tile):
        return step.Step(tile, format_, width, has_mask), sizes._replace(tasks=tasks, group=group)
    kernel = blocks.Blocks(tile, format_, width, has_mask, blocks.vectors_for(tile, rows))
    return kernel, sizes._replace(tasks=tasks * ceil_div(rows, kernel.rows), group=group)


def backward(
    tile: Tile, format_: Format, width: int, has_mask: bool, batch_extent: int, sizes: Sizes
) -> Plan:
    """Each head is a task, for heads that share their keys might be too few for the threads."""
    kernel = Backward(tile, format_, width, has_mask, blocks.vectors_for(tile, sizes.query_extent))
    return kernel, sizes._replace(tasks=batch_extent * sizes.heads, group=1)
