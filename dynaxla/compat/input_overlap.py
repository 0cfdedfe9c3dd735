"""Guard how a graph's inputs lie in memory, where AOTAutograd relies on that and Dynamo does not.

Inputs that overlap a written one are traced as views of one base, at fixed offsets. All others are
taken to be independent. Neither assumption is checked when the graph is used again.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import Node

from dynaxla.compat import trace_time

_address = torch._C._storage_address  # type: ignore[attr-defined]


def _span(x: torch.Tensor) -> tuple[int, int]:
    """Its first byte in the storage, and the one after its last."""
    first = int(x.storage_offset())
    reach = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return first * x.itemsize, (first + reach) * x.itemsize


def _overlap(views: Sequence[torch.Tensor]) -> bool:
    # torch compares all pairs, which is slow for the slices of one flat buffer.
    spans = itertools.pairwise(sorted(map(_span, views)))
    may_meet = any(start < end for (_, end), (start, _) in spans)
    return may_meet and bool(compute_overlapping_tensors(list(views), symbolic=False))


def _overlaps(tensors: Sequence[torch.Tensor], written: int) -> list[Hashable]:
    """The place of each tensor in a written storage of which some views overlap.

    The first `written` tensors are the written ones.
    """
    groups = defaultdict(list)
    for position, address in enumerate(map(_address, tensors)):
        groups[address].append(position)
    return [
        (position, group[0], x.storage_offset(), x._base is not None and x._base.shape)
        for group in groups.values()
        if len(group) > 1 and group[0] < written
        if _overlap([tensors[position] for position in group])
        for position in group
        for x in [tensors[position]]
    ]


def guard(inputs: Sequence[Node], written: Collection[Node], fixed: Collection[Node]) -> None:
    """`written` and `fixed` are among `inputs`. The graph holds the storage offsets of `fixed`."""
    nodes, read, tensors = trace_time.tensor_reader(sorted(inputs, key=lambda x: x not in written))
    if not fixed and len(nodes) < 2:
        return
    count = sum(node in written for node in nodes)
    are_fixed = [position for position, node in enumerate(nodes) if node in fixed]

    def places(given: Sequence[torch.Tensor]) -> Any:
        return _overlaps(given, count), [given[i].storage_offset() for i in are_fixed]

    traced = places(tensors)
    accepts_separate = traced == ([], [])

    def holds(local: Any, scope: Any) -> bool:
        given = read(local, scope)
        if accepts_separate and len(changed := set(map(_address, given[:count]))) == count:
            return changed.isdisjoint(map(_address, given[count:])) or places(given) == traced
        return places(given) == traced

    trace_time.add_frame_guard(holds, "inputs overlap a written one as they did")
