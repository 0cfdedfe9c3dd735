"""What is true of an op whatever its arguments, declared once.

Passes and rules ask `of(op)`, or `node.traits`, and never look into an op's name. What torch's
schema says is read from there; the rest is declared below, or with `declare` beside a Python
function that a pass puts into the Plan.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dynaxla.compat.operators import Operator, operator_of
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim, Shape

Function = TypeVar("Function", bound=Callable[..., Any])
MultiplyAdds = Callable[[Sequence[Shape], Shape], Dim]
"""From the shapes of the tensor arguments, and of the first result."""


@dataclass(frozen=True)
class Traits:
    random: bool = False
    """Reads or advances the state of a random number generator."""
    random_unless_zero: str = ""
    """A parameter such as a dropout rate: the op is random unless that is zero."""
    mutating: bool = False
    view: bool = False
    """Its results share memory with its first argument."""
    rearranging: bool = False
    """A view of every element once, with the same dtype and no lazy conj or neg bit."""
    keeps_storage_layout: bool = False
    """Its result's storage is arranged as its first argument's, offset and gaps included."""
    addresses_storage: bool = False
    """Takes strides and an offset into storage, and so may reach beyond its operand."""
    collective: bool = False
    host: bool = False
    """Bookkeeping on sizes and numbers, which computes no tensor."""
    uninitialized: bool = False
    nonunique: bool = False
    """Other results would be as right, as with the signs of eigenvectors."""
    lookup: bool = False
    """Reads only some rows of its first argument."""
    unchecked_indices: bool = False
    """Eager trusts its indices to be in range."""
    takes_float8: bool = False
    """Eager runs it on float8 tensors, as it does all views. It refuses most arithmetic."""
    spatial_axes: int = 2
    """For pooling: the number of trailing axes that it works on."""
    multiply_adds: MultiplyAdds | None = None


_COLLECTIVE_NAMESPACES = (
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
    "_dtensor",
)

_declared: dict[str, dict[str, Any]] = {}
"""By overload, as in ``aten.index.Tensor``, or for all overloads, as in ``aten.view``."""


def _declare(names: str, **traits: Any) -> None:
    """A name without a dot is that of an ATen op."""
    for name in names.split():
        _declared.setdefault(name if "." in name else f"aten.{name}", {}).update(traits)


def declare(**traits: Any) -> Callable[[Function], Function]:
    """Give a Python function its traits, where it is defined."""

    def register(function: Function) -> Function:
        _declared.setdefault(operator_of(function).name, {}).update(traits)
        return function

    return register


@functools.cache
def of(op: Operator) -> Traits:
    from_schema = Traits(
        random=op.is_seeded,
        mutating=bool(op.written),
        view=op.returns_alias and not op.written,
        collective=op.namespace in _COLLECTIVE_NAMESPACES,
    )
    declared = _declared.get(op.packet, {}) | _declared.get(op.name, {})
    traits = dataclasses.replace(from_schema, **declared)
    return dataclasses.replace(traits, keeps_storage_layout=True) if traits.view else traits


def _matrix_product(operands: Sequence[Shape], result: Shape) -> Dim:
    return sizes.numel(result) * operands[-1][-2]


def _product_of_rows(operands: Sequence[Shape], result: Shape) -> Dim:
    """Whatever form the second operand is stored in."""
    return sizes.numel(operands[0]) * result[-1]


def _convolution(operands: Sequence[Shape], result: Shape) -> Dim:
    return sizes.numel(result) * sizes.numel(operands[1][1:])


def _convolution_backward(operands: Sequence[Shape], result: Shape) -> Dim:
    grad, _, weight = operands[:3]
    return 2 * sizes.numel(grad) * sizes.numel(weight[1:])


def _attention(operands: Sequence[Shape], result: Shape) -> Dim:
    query, key = operands[:2]
    return 2 * sizes.numel(query) * key[-2]


def _attention_backward(operands: Sequence[Shape], result: Shape) -> Dim:
    """One product for the scores again, and one for each of four gradients."""
    _, query, key = operands[:3]
    return 5 * sizes.numel(query) * key[-2]


_declare(
    """higher_order.run_and_save_rng_state higher_order.run_with_rng_state
    higher_order.graphsafe_run_with_rng_state""",
    random=True,
)

# Aliases that their schemas hide from autograd.
_declare("_unsafe_view aten.unsafe_split.Tensor", view=True)
_declare("view _unsafe_view permute t transpose squeeze unsqueeze", rearranging=True)
_declare("aten.view.dtype", rearranging=False)
_declare(
    """copy slice_scatter select_scatter diagonal_scatter as_strided_scatter
    prims.as_strided_scatter""",
    keeps_storage_layout=True,
)
_declare(
    "as_strided as_strided_scatter prims.as_strided prims.as_strided_scatter",
    addresses_storage=True,
)

_declare(
    """_local_scalar_dense _assert_scalar _assert_tensor_metadata sym_size sym_stride sym_numel
    sym_storage_offset sym_is_contiguous sym_constrain_range sym_constrain_range_for_size
    prims._make_token prims._sink_tokens""",
    host=True,
)
_declare(
    """empty empty_like empty_permuted empty_strided new_empty new_empty_strided prims.empty
    prims.empty_permuted prims.empty_strided""",
    uninitialized=True,
)
_declare("_linalg_eigh _linalg_svd", nonunique=True)
_declare("embedding index_select aten.index.Tensor", lookup=True)
_declare("_unsafe_index _unsafe_index_put", unchecked_indices=True)
_declare(
    """avg_pool3d avg_pool3d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward adaptive_max_pool3d
    adaptive_max_pool3d_backward fractional_max_pool3d fractional_max_pool3d_backward
    max_unpool3d""",
    spatial_axes=3,
)

_declare(
    """_to_copy clone copy lift_fresh_copy prims.convert_element_type cat stack flip roll repeat
    constant_pad_nd slice_scatter select_scatter where index index_select embedding index_put
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros zero
    ones ones_like new_ones full full_like new_full fill scalar_tensor _scaled_mm _scaled_mm_v2
    quantized_decomposed.quantize_per_tensor quantized_decomposed.dequantize_per_tensor
    quantized_decomposed.quantize_per_channel quantized_decomposed.convert_element_type
    higher_order.cond higher_order.while_loop""",
    takes_float8=True,
)

_declare("mm bmm addmm baddbmm", multiply_adds=_matrix_product)
_declare(
    "_int_mm _weight_int8pack_mm _weight_int4pack_mm_for_cpu _scaled_mm _scaled_mm_v2 _grouped_mm",
    multiply_adds=_product_of_rows,
)
_declare("convolution", multiply_adds=_convolution)
_declare("convolution_backward", multiply_adds=_convolution_backward)
_declare(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
    random=False,
    random_unless_zero="dropout_p",
    multiply_adds=_attention,
)
_declare(
    """_scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention_backward""",
    random=False,
    multiply_adds=_attention_backward,
)
