"""Decompositions that correct what tracing predicts for some CPU kernels: mostly their strides.

A result gets its traced strides, so where torch's shape functions disagree with the real kernel,
the op is traced on a contiguous operand and its result laid out as eager would have it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dynaxla import targets
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.rules.bags import SUM

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _rises(x: Tensor, order: list[int]) -> bool:
    """Whether the strides are known to rise somewhere along `order`. This adds no guard."""
    long = [axis for axis in order if statically_known_true(x.shape[axis] > 1)]
    strides = [x.stride(axis) for axis in long]
    return any(
        statically_known_true(a > 0) and statically_known_true(a < b)
        for a, b in itertools.pairwise(strides)
    )


def _is_mispredicted(x: Tensor) -> bool:
    target = targets.NATIVE.get(x.device.type)
    return target is not None and target.needs_shape_corrections


def _is_permuted(x: Tensor) -> bool:
    return _is_mispredicted(x) and _rises(x, list(range(x.ndim)))


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim in CHANNELS_LAST and _is_permuted(x) and not _rises(x, [0, *range(2, x.ndim), 1])


def _always_contiguous(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(x.contiguous(), *args, **kwargs) if _is_permuted(x) else NotImplemented


def _contiguous_unless_channels_last(op: Any, x: Tensor, *args: Any) -> Any:
    return NotImplemented if _is_channels_last(x) else _always_contiguous(op, x, *args)


def _keeps_channels_last(op: Any, x: Tensor, *args: Any) -> Any:
    if not _is_channels_last(x):
        return NotImplemented
    return op(x.contiguous(), *args).contiguous(memory_format=CHANNELS_LAST[x.ndim])


def _roll(x: Tensor, shifts: list[int], dims: list[int] | None = None) -> Any:
    return _keeps_channels_last(aten.roll.default, x, shifts, dims) if dims else NotImplemented


def _softmax_backward(op: Any, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
    """Tracing gives the result `input_dtype`; the kernels heed that only from float32 to half."""
    if input_dtype is grad.dtype or (grad.dtype, input_dtype) == (torch.float32, torch.float16):
        return NotImplemented
    return op(grad, y, dim, grad.dtype)


def _bags_without_gradient(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> Any:
    """Tracing gives the by-products other lengths than the CPU's kernel does."""
    if not _is_mispredicted(table):
        return NotImplemented
    options = scale_by_frequency, mode, sparse, weights, include_last_offset, padding_index
    result, bag_of_id, counts, winners = aten._embedding_bag(table, ids, offsets, *options)
    if mode == SUM:
        counts, winners = (counts.new_zeros(offsets.shape) for _ in range(2))
        if table.dtype is torch.bfloat16 and table.stride(1) == 1 and padding_index < 0:
            bag_of_id = bag_of_id.new_zeros(0)
    return result, bag_of_id, counts, winners


_CORRECTIONS: dict[Any, Callable[..., Any]] = {
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _softmax_backward,
    aten.isin.Tensor_Tensor: _always_contiguous,
    aten.log_sigmoid_forward.default: _always_contiguous,
    aten._native_batch_norm_legit.no_stats: _contiguous_unless_channels_last,
    aten._native_batch_norm_legit_functional.default: _contiguous_unless_channels_last,
    aten._native_batch_norm_legit_no_training.default: _contiguous_unless_channels_last,
    aten.channel_shuffle.default: _keeps_channels_last,
    aten.max_unpool2d.default: _keeps_channels_last,
}
TRACING_CORRECTIONS: dict[Any, Any] = {
    aten.roll.default: _roll,
    aten._embedding_bag_forward_only.default: _bags_without_gradient,
} | {op: functools.partial(correction, op) for op, correction in _CORRECTIONS.items()}
