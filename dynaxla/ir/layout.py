"""A tensor's layout: its strides, and the physical order of its axes, major to minor."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any


def physical_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Axes by falling stride. Those of length one or stride zero stay where they are."""
    telling = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis] > 0]
    ranked = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in telling else axis for axis in range(len(shape)))


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    """The strides without gaps or overlaps; row-major by default. Sizes may be symbolic."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * (max(n, 1) if isinstance(n := shape[axis], int) else n)
    return tuple(strides)


def is_dense(
    shape: Sequence[Any],
    strides: Sequence[Any],
    order: Sequence[int] | None = None,
    equal: Callable[[Any, Any], bool] = operator.eq,
) -> bool:
    """Whether these are the `dense_strides`, but for axes of length one."""
    axes = zip(shape, strides, dense_strides(shape, order), strict=True)
    return all(equal(n, 1) or equal(stride, dense) for n, stride, dense in axes)


def as_rows(shape: Sequence[Any]) -> tuple[Any, Any]:
    """All axes but the last, merged."""
    return math.prod(shape[:-1]), shape[-1]
