"""Forward-mode automatic differentiation."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad


def has_tangents(values: Iterable[Any]) -> bool:
    """Outside a dual level this looks at no value."""
    return forward_ad._current_level >= 0 and any(
        isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def enters_dual_level(function: Any) -> bool:
    """The function that Dynamo records for it has moved between versions of torch."""
    return getattr(function, "__name__", "") in ("enter_dual_level", "_enter_dual_level")
