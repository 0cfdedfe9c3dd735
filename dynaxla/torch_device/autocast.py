"""The ops that autocast casts on this device: those that it casts on CUDA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynaxla.compat.operators import aten, overloads
from dynaxla.ir.plan import leaves, map_leaves
from dynaxla.targets import RESIDENT_TYPE
from dynaxla.torch_device.host import is_ours

_NARROW = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot
    linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log
    log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d pdist poisson_nll_loss pow reciprocal renorm rms_norm
    rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
    cross_entropy_loss cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax norm prod
    softmax sum
"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
)


def _is_cast(x: Any) -> bool:
    return is_ours(x) and x.is_floating_point() and x.dtype is not torch.float64


def _widest(arguments: Any) -> torch.dtype:
    dtypes = [x.dtype for x in leaves(arguments) if _is_cast(x)]
    return functools.reduce(torch.promote_types, dtypes or [torch.float32])


def _casting(op: Any, choose: Callable[[Any], torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)
    torch.set_autocast_enabled(RESIDENT_TYPE, False)
    try:
        args, kwargs = map_leaves(lambda x: x.to(dtype) if _is_cast(x) else x, (args, kwargs))
        return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(RESIDENT_TYPE, True)


def kernels() -> Iterator[tuple[Any, Callable[..., Any]]]:
    policies: dict[str, Callable[[Any], torch.dtype]] = {
        _NARROW: lambda _: torch.get_autocast_dtype(RESIDENT_TYPE),
        _FLOAT32: lambda _: torch.float32,
        _WIDEST: _widest,
    }
    for names, choose in policies.items():
        for op in (op for name in names.split() for op in overloads(getattr(aten, name))):
            yield op, functools.partial(_casting, op, choose)
