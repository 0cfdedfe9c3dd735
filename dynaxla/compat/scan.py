"""torch's loop over the first axis, for use while AOTAutograd traces."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op


def scan(
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    rows: Sequence[Tensor],
    fixed: Sequence[Tensor],
) -> Sequence[Tensor]:
    """``step(*state, *row, *fixed)`` gives the next state, then what is to be stacked.

    It may use no tensor but its arguments, and its results may not alias them or each other.
    """
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*state, *rows, *fixed)):
        # torch 2.11 passes no gradient from step to step through a state that starts without one.
        state = [x if x.requires_grad else x.detach().requires_grad_() for x in state]
    return scan_op(step, list(state), list(rows), tuple(fixed))
