"""torch's loop over the first axis, for use while AOTAutograd traces."""

from collections.abc import Callable, Sequence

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
    return scan_op(step, list(state), list(rows), tuple(fixed))
