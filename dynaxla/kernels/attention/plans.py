"""Which kernel takes a call of attention, and in how many tasks."""

from dynaxla.kernels.attention import blocks, step
from dynaxla.kernels.attention.backward import Backward
from dynaxla.kernels.attention.heads import AttentionKernel, Sizes
from dynaxla.kernels.code import ceil_div
from dynaxla.kernels.formats import Format
from dynaxla.kernels.tasks import PRODUCTS_PER_BYTE, threads_for
from dynaxla.kernels.tiles import Tile

Plan = tuple[AttentionKernel, Sizes]


def _threads(sizes: Sizes, batch_extent: int, width: int, products: int) -> int:
    """A single query costs as much as several, for it waits for its keys."""
    rows = max(sizes.query_extent, PRODUCTS_PER_BYTE)
    scores = batch_extent * sizes.heads * rows * sizes.key_extent
    return threads_for(products * scores * width / PRODUCTS_PER_BYTE)


def forward(
    tile: Tile, format_: Format, width: int, has_mask: bool, batch_extent: int, sizes: Sizes
) -> Plan:
    """The heads that share their keys are served together, and so read them once."""
    group = sizes.heads_per_key
    sizes = sizes._replace(group=group, threads=_threads(sizes, batch_extent, width, 2))
    rows, tasks = sizes.query_extent * group, batch_extent * sizes.heads // group
    if rows <= step.most_rows(tile):
        return step.Step(tile, format_, width, has_mask), sizes._replace(tasks=tasks)
    kernel = blocks.Blocks(tile, format_, width, has_mask, blocks.vectors_for(tile, rows))
    return kernel, sizes._replace(tasks=tasks * ceil_div(rows, kernel.rows))


def backward(
    tile: Tile, format_: Format, width: int, has_mask: bool, batch_extent: int, sizes: Sizes
) -> Plan:
    """Each head is a task, for heads that share their keys might be too few for the threads."""
    kernel = Backward(tile, format_, width, has_mask, blocks.vectors_for(tile, sizes.query_extent))
    threads = _threads(sizes, batch_extent, width, 5)
    return kernel, sizes._replace(tasks=batch_extent * sizes.heads, threads=threads, group=1)
