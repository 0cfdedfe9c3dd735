"""Keep what a frozen graph computes from its weights, until one of them changes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dynaxla.compat.tensors import has_memory
from dynaxla.runtime.operands import Slots
from dynaxla.runtime.weights.derived import DerivedValues, layout_of
from dynaxla.runtime.weights.sharing import Sharing


def keeping_results(names: Sequence[str]) -> Callable[..., Any]:
    """Takes the place of `passes.freezing.of_weights`. One graph may serve several models."""
    values, graph = DerivedValues(exact=True), object()

    def of_weights(body: Callable[..., Any], *weights: torch.Tensor, slots: Slots) -> Any:
        if not all(map(has_memory, weights)):
            return body(*weights)
        key, sharing = (graph, *map(layout_of, weights)), Sharing(slots, is_training=False)
        return values.get(key, weights, names, sharing, lambda: body(*weights))

    return of_weights
