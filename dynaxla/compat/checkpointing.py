"""Learn that Dynamo has given up on a checkpointed function, all of which then runs in eager."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch._dynamo
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable


@contextlib.contextmanager
def noting_breaks(tell: Callable[[str, str], None]) -> Iterator[None]:
    """While a frame is traced. `tell` gets the reason for each, and its place in the source."""
    trace, found = CheckpointHigherOrderVariable.call_function, dict[str, str]()

    def noting(*args: Any, **kwargs: Any) -> Any:
        try:
            return trace(*args, **kwargs)
        except Unsupported as error:
            stack = getattr(error, "real_stack", None)
            place = f"{stack[-1].filename}:{stack[-1].lineno}" if stack else "an unknown line"
            found[str(error).strip().partition("\n")[0]] = place
            raise

    try:
        with patch.object(CheckpointHigherOrderVariable, "call_function", noting):
            yield
    finally:
        for reason, place in found.items():
            tell(reason, place)


def without_replayed_side_effects() -> contextlib.AbstractContextManager[object]:
    """Lets a checkpointed function change Python objects, in the forward pass alone."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
