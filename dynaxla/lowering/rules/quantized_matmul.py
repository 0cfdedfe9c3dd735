"""Matrix products of int8, packed int4 and float8 operands."""

from collections.abc import Sequence
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.compat.narrow_types import int4_packing
from dynaxla.errors import Unsupported, require
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.lowering.arguments import flat
from dynaxla.lowering.promotion import cast
from dynaxla.lowering.rules.matmul import contract
from dynaxla.lowering.table import Op, rule

_INT4_GROUP_SIZES = (32, 64, 128, 256)
# The values of torch.nn.functional.ScalingType.
_TENSOR_WISE, _ROW_WISE = 0, 1
_SCALED_OUTPUTS = (torch.float8_e4m3fn, torch.float8_e5m2)


@rule("aten._int_mm.default")
def integer_matmul(op: Op, a: Value, b: Value) -> Value:
    if a.dtype is b.dtype:
        return hlo.einsum("ik,kj->ij", a, b, hlo.i32)
    # StableHLO wants operands of one type, and an unsigned byte is a signed one plus 128.
    product = hlo.einsum("ik,kj->ij", hlo.bitcast(a ^ 128, hlo.i8), b, hlo.i32)
    return product + hlo.reduce_sum(hlo.convert(b, hlo.i32), [0]) * 128


@rule("aten._weight_int8pack_mm.default")
def int8_weight_matmul(op: Op, x: Value, weight: Value, scales: Value) -> Value:
    require(scales.dtype is x.dtype, "its scales have another dtype than its input")
    return contract("ik,kj->ij", x, hlo.transpose(weight, [1, 0])) * hlo.widen(scales)


def _int4_blocks(x: Value, packed: Value, scales: Value, width: int, neighbours: bool) -> Value:
    """The product with whole blocks of `width` outputs, each stored as [inputs, width / 2] bytes.

    `scales` is [groups, outputs, 2]: a scale and an offset. The weights of each nibble make a
    product of their own, so that only the results have to be put in order.
    """
    rows, inputs = x.shape
    groups, outputs, _ = map(int, scales.shape)
    blocks, half = outputs // width, width // 2
    packed = hlo.reshape(packed, [blocks, groups, inputs // groups, half])
    pair_axis = 3 if neighbours else 2
    within_block = [half, 2] if neighbours else [2, half]
    scales = hlo.reshape(hlo.widen(scales), [groups, blocks, *within_block, 2])
    products = []
    for position, nibble in enumerate((packed & 15, packed >> 4)):
        own = hlo.narrow(scales, pair_axis, position, 1)
        own = hlo.transpose(hlo.reshape(own, [groups, blocks, 1, half, 2]), [1, 0, 2, 3, 4])
        scale, offset = (hlo.squeeze(hlo.narrow(own, 4, part, 1), 4) for part in (0, 1))
        weight = (hlo.convert(nibble, hlo.f32) - 8) * scale + offset
        weight = hlo.reshape(weight, [blocks, inputs, half])
        products.append(contract("ik,bkj->ibj", hlo.widen(x), weight))
    return hlo.reshape(hlo.stack(products, pair_axis), [rows, outputs])


@hlo.overridable
def leading_int4_blocks(
    x: Value, packed: Value, scales: Value, count: int, width: int, neighbours: bool
) -> Value:
    """The product with the first `count` outputs, which are whole blocks."""
    packed, scales = hlo.narrow(packed, 0, 0, count), hlo.narrow(scales, 1, 0, count)
    return _int4_blocks(x, packed, scales, width, neighbours)


@rule("aten._weight_int4pack_mm_for_cpu.default")
def int4_weight_matmul(op: Op, x: Value, packed: Value, group_size: int, scales: Value) -> Value:
    outputs, inputs, group_size = int(packed.shape[0]), int(x.shape[1]), int(group_size)
    require(
        group_size in _INT4_GROUP_SIZES
        and outputs % 16 == inputs % group_size == 0
        and 2 * packed.shape[1] == inputs
        and scales.shape == (inputs // group_size, outputs, 2)
        and scales.dtype is x.dtype,
        "its operands do not fit the packed format",
    )
    width, neighbours = int4_packing()
    rest, products = outputs % width, []
    if whole := outputs - rest:
        products.append(leading_int4_blocks(x, packed, scales, whole, width, neighbours))
    if rest:
        # A last, narrower block always pairs neighbours.
        packed, scales = hlo.narrow(packed, 0, whole, rest), hlo.narrow(scales, 1, whole, rest)
        products.append(_int4_blocks(x, packed, scales, rest, True))
    return hlo.concatenate(products, 1)


def _is_single(scale: Value) -> bool:
    return sizes.same(scale.numel, 1)


def _scaled_product(
    a: Value, b: Value, scale_a: Value, scale_b: Value, bias: Value | None
) -> Value:
    require(scale_a.dtype is scale_b.dtype is hlo.f32, "its scales are not float32")
    rows, columns = a.shape[0], b.shape[1]
    by_tensor = _is_single(scale_a) and _is_single(scale_b)
    by_row = sizes.same_shape(scale_a.shape + scale_b.shape, (rows, 1, 1, columns))
    require(by_tensor or by_row, "it scales neither whole tensors nor rows")
    # bfloat16 holds every float8 exactly, whichever two kinds meet.
    product = contract("ik,kj->ij", hlo.convert(a, hlo.bf16), hlo.convert(b, hlo.bf16))
    product = product * hlo.unsqueeze(flat(scale_a), 1) * flat(scale_b)
    if bias is None:
        return product
    require(sizes.same(bias.numel, columns), "its bias does not fit")
    return product + cast(flat(bias), hlo.f32)


@hlo.overridable
def scale_output(product: Value, scale: Value) -> Value:
    raise Unsupported("the meaning of its output scale depends on the device")


@rule("aten._scaled_mm.default")
def scaled_matmul(
    op: Op,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None,
    scale_result: Value | None,
    out_dtype: torch.dtype | None,
    fast_accumulation: bool,
) -> Value:
    product = _scaled_product(a, b, scale_a, scale_b, bias)
    if scale_result is None:
        return product
    require(
        _is_single(scale_result) and scale_result.dtype is hlo.f32,
        "its output scale is not one float32",
    )
    return scale_output(product, flat(scale_result)) if out_dtype in _SCALED_OUTPUTS else product


@rule("aten._scaled_mm_v2.default")
def scaled_matmul_by_recipe(
    op: Op,
    a: Value,
    b: Value,
    scales_a: Sequence[Value],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scales_b: Sequence[Value],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Value | None,
    out_dtype: torch.dtype | None,
    contracted: Sequence[int],
    *hints: Any,
) -> Value:
    is_plain = list(recipe_a) == list(recipe_b) in ([_TENSOR_WISE], [_ROW_WISE])
    require(is_plain and not any([*swizzle_a, *swizzle_b]), "it scales blocks")
    require(not contracted, "it names the axes to contract")
    return _scaled_product(a, b, scales_a[0], scales_b[0], bias)
