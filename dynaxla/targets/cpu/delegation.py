"""Large ops on which XLA:CPU stays far behind ATen, whatever form we give them.

Leaving a segment loses fusion, and costs about a pass over the op's operands. So an op is listed
only where `make bench ARGS="ops op-db kernels"` finds it about twice as slow, or worse.
"""

from collections.abc import Callable
from typing import Any

import torch

from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Plan, TensorType
from dynaxla.kernels import library

Condition = Callable[[dict[str, Any], Plan], bool]
"""On the op's arguments by name, and its plan."""

# Below this many elements, the op takes less than the call of another segment.
_LARGE = 2**18
_CONVOLUTIONS = ("aten.convolution", "aten.convolution_backward")
_SLOW: dict[str, Condition] = {}


def _delegate(names: str, when: Condition = lambda arguments, plan: True) -> None:
    _SLOW.update({f"aten.{name}": when for name in names.split()})


def _as_traced(size: sizes.Dim, plan: Plan) -> int:
    return sizes.substitute(size, plan.samples)


def is_faster_in_aten(node: Node, plan: Plan) -> bool:
    if not (condition := _SLOW.get(node.op.packet)):
        return False
    types = [v.type for v in (*node.reads(), *node.results) if isinstance(v.type, TensorType)]
    is_large = any(_as_traced(sizes.numel(type_.shape), plan) >= _LARGE for type_ in types)
    return is_large and condition(node.op.bind(node.args, node.kwargs), plan)


def _count_convolutions(plan: Plan) -> int:
    return sum(node.op.packet in _CONVOLUTIONS for node in plan.graph.nodes)


def _is_slow_convolution(arguments: dict[str, Any], plan: Plan) -> bool:
    """XLA's own op is all that there is for float64, or on a CPU without our kernels."""
    weight = arguments["weight"].tensor
    if weight.dtype is torch.float32 and library.best_tile() is None:
        return arguments["groups"] != 1 or len(weight.shape) == 5
    return weight.dtype is torch.float64


def _is_on_last_axis(arguments: dict[str, Any], plan: Plan) -> bool:
    return arguments["dim"] in (-1, len(arguments["self"].tensor.shape) - 1)


_delegate("convolution convolution_backward", _is_slow_convolution)
# Without convolutions around them, these pay for moving the channels last and back.
_delegate(
    "reflection_pad2d replication_pad2d max_pool3d_with_indices",
    lambda _, plan: not _count_convolutions(plan),
)
# XLA runs these on one thread, element by element.
_delegate("cumsum cumprod", _is_on_last_axis)
_delegate("cummax cummin scatter_add topk _embedding_bag _embedding_bag_forward_only")
_delegate("adaptive_max_pool2d adaptive_max_pool3d grid_sampler_3d bucketize searchsorted")
# ATen takes one branch of these for each element, and ends its series early. XLA computes them all.
_delegate("erfinv igamma igammac polygamma digamma")
_SPECIAL = "zeta ndtri log_ndtr i1 i1e spherical_bessel_j0"
_BESSEL = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1"
_SCALED_BESSEL = "scaled_modified_bessel_k0 scaled_modified_bessel_k1"
for _name in f"{_SPECIAL} {_BESSEL} {_SCALED_BESSEL}".split():
    _delegate(f"special_{_name}")
for _family, _kinds in (
    ("chebyshev", "t u v w"),
    ("shifted_chebyshev", "t u v w"),
    ("hermite", "h he"),
    ("laguerre", "l"),
    ("legendre", "p"),
):
    _delegate(" ".join(f"special_{_family}_polynomial_{kind}" for kind in _kinds.split()))
