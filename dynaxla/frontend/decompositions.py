"""Ops that AOTAutograd rewrites into others before they reach the table.

torch's decompositions are taken one by one. Its core set as a whole gives wrong attention
gradients and stops rejecting some bad indices.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dynaxla.compat.operators import is_operator, operator_of, torch_decompositions
from dynaxla.compat.symbolic import check, check_index
from dynaxla.frontend import optimizers
from dynaxla.frontend.shape_corrections import TRACING_CORRECTIONS
from dynaxla.lowering import all_rules  # noqa: F401
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.table import RULES, USER_RULES

_FROM_TORCH = [
    aten._chunk_cat,
    aten._euclidean_dist,
    aten._fused_rms_norm,
    aten._fused_rms_norm_backward,
    aten._unsafe_masked_index,
    aten._unsafe_masked_index_put_accumulate,
    aten.affine_grid_generator,
    aten.block_diag,
]


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Turn masks into positions, so that `nonzero` alone has a size that depends on data."""
    masks = [i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices]
    if not any(masks):
        return NotImplemented
    positions: list[Tensor | None] = []
    for index, is_mask in zip(indices, masks, strict=True):
        if index is not None and is_mask:
            for axis, length in enumerate(index.shape, len(positions)):
                check_index(
                    length == x.shape[axis], lambda: "the mask's shape does not match the tensor's"
                )
            positions.extend(index.nonzero().unbind(1))
        else:
            positions.append(index)
    return aten.index(x, positions)


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    x, mask = x.reshape(-1), mask.reshape(-1)
    if isinstance(mask.numel(), int) and mask.numel() < 2:
        # Dynamo has assumed that the count can reach 2, and refuses a narrower range.
        x, mask = (torch.cat([t, t.new_zeros(2)]) for t in (x, mask))
    return x[mask.nonzero()[:, 0]]


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """Only the plain count of int64 is traced with eager's dtype by every version of torch."""
    is_valid = x.ndim == 1 and not (x.is_floating_point() or x.dtype is torch.bool)
    if not is_valid or (weights is None and x.dtype is torch.int64):
        return NotImplemented
    counts = aten.bincount(x.long(), None, minlength)
    # With nothing to count, eager ignores the weights.
    if weights is None or (isinstance(x.numel(), int) and not x.numel()):
        return counts
    message = "weights should be 1-d and have the same length as input"
    check(weights.ndim == 1 and weights.shape[0] == x.shape[0], lambda: message)
    weights = weights if weights.dtype is torch.float32 else weights.double()
    return weights.new_zeros(counts.shape).index_add(0, x.long(), weights)


def _as_strided_copy(x: Tensor, *place: Any) -> Tensor:
    """It may read memory outside `x`, which only a view of the real tensor can reach."""
    return x.as_strided(*place).clone(memory_format=torch.contiguous_format)


def _trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    lacking_a: Sequence[int],
    lacking_b: Sequence[int],
    lacking_c: Sequence[int],
    summed: Sequence[int],
    unrolled: int = 1,
) -> Tensor:
    """The product behind `bilinear` and its gradients. Each operand lacks some of the axes."""
    rank = a.ndim + len(lacking_a)
    terms = [
        "".join(string.ascii_letters[axis] for axis in range(rank) if axis not in lacking)
        for lacking in (lacking_a, lacking_b, lacking_c, summed)
    ]
    return torch.einsum(f"{','.join(terms[:3])}->{terms[3]}", a, b, c).contiguous()


def _choose_qparams_per_token(x: Tensor, dtype: torch.dtype) -> Any:
    """A rule would have to return float64 and int64, which torch traces and eager does not give."""
    if dtype is not torch.int8:
        return NotImplemented
    largest = x.abs().amax(-1, keepdim=True)
    scales = (largest.float() if x.dtype is torch.float16 else largest).clamp(min=1e-5) / 127
    return scales, torch.zeros_like(scales)


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = _of_aten()
    # torch defines this op only once a program imports its module.
    if late := getattr(torch.ops.quantized_decomposed, "choose_qparams_per_token", None):
        table = table | {late.default: _choose_qparams_per_token}
    return {
        op: form
        for op, form in table.items()
        if is_operator(op) and operator_of(op).name not in USER_RULES
    }


@functools.cache
def _of_aten() -> dict[Any, Callable[..., Any]]:
    table = torch_decompositions(_FROM_TORCH)
    table = {op: function for op, function in table.items() if operator_of(op).name not in RULES}
    return (
        table
        | TRACING_CORRECTIONS
        | optimizers.DECOMPOSITIONS
        | {
            aten._trilinear.default: _trilinear,
            aten.bincount.default: _bincount,
            aten.as_strided_copy.default: _as_strided_copy,
            aten.index.Tensor: _index,
            aten.masked_select.default: _masked_select,
        }
    )
