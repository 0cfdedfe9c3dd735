"""Small conversions of ATen's arguments that many rules share."""

from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.compat.operators import aten as aten
from dynaxla.compat.operators import prims as prims
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.table import Op


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Value, dims: Sequence[int] | int | None) -> list[int]:
    """The axes that a reduction covers: all of them if `dims` is None or empty."""
    if isinstance(dims, int):
        dims = [dims]
    return sorted({dim % x.ndim for dim in dims}) if dims and x.ndim else list(range(x.ndim))


def count_along(x: Value, axes: Sequence[int]) -> Dim:
    return sizes.numel(x.shape[axis] for axis in axes)


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else hlo.reshape(x, [1])


def per_axis(values: Sequence[Dim] | int, rank: int) -> list[int]:
    """A stride, padding or the like for each of `rank` axes; one number stands for all."""
    numbers = [values] if isinstance(values, int) else [int(value) for value in values]
    return numbers * rank if len(numbers) == 1 else numbers


def along(vector: Value, axis: int, like: Value) -> Value:
    """Broadcast a vector so that it runs along `axis` of `like`, in the dtype of `like`."""
    return hlo.broadcast_in_dim(hlo.convert(vector, like.dtype), like.shape, [axis % like.ndim])


def shaped(op: Op, *values: Value | None) -> list[Value | None]:
    """Give each result its traced shape, and drop those that were not asked for."""
    return [
        None if traced is None or value is None else hlo.reshape(value, traced.shape)
        for traced, value in zip(op.results, values, strict=True)
    ]


def flat(x: Value) -> Value:
    return hlo.reshape(x, [x.numel])
