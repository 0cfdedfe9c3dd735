"""Where a view's elements lie in its storage's buffer.

What a program must be compiled for is kept apart from the numbers that it can take as operands, so
that a slice at another place, or of another length, needs no new program.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dynaxla.ir import layout
from dynaxla.runtime.resident.storage import Held


class Edge(NamedTuple):
    """One axis of the buffer, reshaped so that the view is a box in it."""

    extent: int
    axis: int | None
    """The view's axis along it. Without one, the box is one element thick."""
    is_shifted: bool
    """Its start is an operand, and not zero."""
    is_covered: bool
    """Only padding lies outside the box."""


class Window(NamedTuple):
    extent: tuple[int, ...]
    """Of the buffer."""
    edges: tuple[Edge, ...] | None
    """If None, each element's place is computed, from the offset, the strides and `runs`."""
    runs: tuple[int, ...] = ()
    """The extents of the buffer's axes, merged wherever no padding lies between."""

    @property
    def is_whole(self) -> bool:
        return self.edges is not None and all(edge.is_covered for edge in self.edges)


class _Run(NamedTuple):
    """An axis of the buffer, with the unpadded ones that follow it."""

    length: int
    extent: int
    unit: int
    """What any split must divide, for its parts not to depend on a padded size."""


def _runs(held: Held) -> list[_Run]:
    runs: list[_Run] = []
    for length, extent in zip(held.shape, held.extent, strict=True):
        if length != extent:
            runs.append(_Run(length, extent, 1))
        else:
            before = runs.pop() if runs else _Run(1, 1, 1)
            runs.append(_Run(*(n * length for n in before)))
    return runs or [_Run(1, 1, 1)]


def _edges(
    run: _Run, start: int, axes: list[tuple[int, int, int | None]]
) -> list[tuple[Edge, int]] | None:
    """With their starts. `axes` are the step, the length and the number of each in this run."""
    axes.sort(key=lambda axis: -axis[0])
    if not axes or axes[-1][0] != 1:
        axes.append((1, 1, None))
    steps = [step for step, _, _ in axes]
    nest = all(outer > inner and not outer % inner for outer, inner in itertools.pairwise(steps))
    if not nest or run.unit % steps[0]:
        return None
    edges, extent, length = [], run.extent, run.length
    for step, count, axis in axes:
        first, start = divmod(start, step)
        if (first + count) * step > length:
            return None
        edges.append((Edge(extent // step, axis, first > 0, count * step == length), first))
        extent = length = step
    return edges


def window_of(
    held: Held, shape: Sequence[int], strides: Sequence[int], offset: int
) -> tuple[Window, list[int]]:
    """And the numbers that it takes at run time."""
    runs = _runs(held)
    steps = layout.dense_strides([run.length for run in runs])
    axes = [
        (s, n, axis) for axis, (n, s) in enumerate(zip(shape, strides, strict=True)) if n > 1 and s
    ]
    found: list[tuple[Edge, int]] = []
    for run, step in zip(runs, steps, strict=True):
        own, axes = [a for a in axes if a[0] >= step], [a for a in axes if a[0] < step]
        start, local = offset // step % run.length, [(s // step, n, axis) for s, n, axis in own]
        edges = None if any(s % step for s, _, _ in own) else _edges(run, start, list(local))
        if edges is None:
            window = Window(held.extent, None, tuple(run.extent for run in runs))
            return window, [offset, *strides, *(run.length for run in runs[1:])]
        found += edges
    edges_only = tuple(edge for edge, _ in found)
    assert math.prod(edge.extent for edge in edges_only) == math.prod(held.extent)
    return Window(held.extent, edges_only), [start for _, start in found if start]


def window_in(held: Held, tensor: torch.Tensor) -> tuple[Window, list[int]]:
    return window_of(held, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
