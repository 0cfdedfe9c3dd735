"""The Plan's types for the fake tensors and symbolic numbers that torch traced."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from dynaxla.compat import symbolic
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import TensorType
from dynaxla.ir.size_functions import FROM_SYMPY
from dynaxla.ir.sizes import Dim

_NUMBER_TYPES = (
    (bool, bool | torch.SymBool),
    (int, int | torch.SymInt),
    (float, float | torch.SymFloat),
)


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


class Untranslatable(Exception):
    """The expression uses a symbol that is not known, or a function that `sizes` lacks."""


def _translate(expr: Any, known: Mapping[str, Dim]) -> Any:
    if expr.is_Integer:
        return int(expr)
    if expr.is_Number:
        return float(expr)
    if expr.is_Symbol and expr.name in known:
        return known[expr.name]
    args = [_translate(arg, known) for arg in expr.args]
    if expr.is_Add or expr.is_Mul:
        if any(isinstance(arg, float) for arg in args):
            return sizes.apply("add" if expr.is_Add else "mul", *args)
        return sum(args) if expr.is_Add else sizes.numel(args)
    if expr.is_Pow and isinstance(args[1], int) and args[1] > 0:
        return sizes.numel([args[0]] * args[1])
    function = FROM_SYMPY.get(type(expr).__name__)
    if function is None:
        raise Untranslatable(str(expr))
    if function in ("max", "min"):
        return functools.reduce(functools.partial(sizes.apply, function), args)
    return sizes.apply(function, *args)


def to_size(number: Any, known: Mapping[str, Dim]) -> Dim:
    """An int or SymInt in terms of the `known` symbols."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    if (expr := symbolic.expression_of(number)) is None:
        raise Untranslatable(str(number))
    return _translate(expr, known)


def size_of(number: Any, known: Mapping[str, Dim]) -> Dim | None:
    """`number` in terms of the `known` symbols, if it can be put so."""
    try:
        return to_size(number, known)
    except Untranslatable:
        return None


def type_of(
    value: Any, known: Mapping[str, Dim], samples: Mapping[str, int]
) -> TensorType | type | None:
    """The order of the axes in memory is the one that they have at the `samples`."""
    if not is_strided(value):
        return next((t for t, kinds in _NUMBER_TYPES if isinstance(value, kinds)), None)
    try:
        shape = tuple(to_size(size, known) for size in value.shape)
    except Untranslatable:
        return None
    device = str(value.device)
    try:
        strides = tuple(to_size(stride, known) for stride in value.stride())
    except Untranslatable:
        return TensorType(value.dtype, shape, device, tuple(range(len(shape))), dense=False)
    offset = size_of(value.storage_offset(), known)
    lengths, steps = ([sizes.substitute(dim, samples) for dim in dims] for dims in (shape, strides))
    order = layout.physical_order(lengths, steps)
    dense = sizes.same(offset, 0) and layout.is_dense(lengths, steps, order)
    return TensorType(
        value.dtype, shape, device, order, strides, 0 if offset is None else offset, dense
    )
