"""The attributes of ops, as Python values. Only the printer turns them into text.

| Python | MLIR |
| --- | --- |
| `bool`, `str` | the same |
| `int`, `float` | an ``i64``, an ``f64`` |
| a NumPy scalar | a number of its type, such as ``i32`` |
| a NumPy array | dense elements |
| a `tuple` of ints | ``array<i64>`` |
| a `list`, a `dict` | an array or a dictionary of attributes |
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

Attributes: TypeAlias = Mapping[str, Any]
Ints: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Enum:
    """A member of one of StableHLO's enumerations, as in ``Enum("precision", "HIGHEST")``."""

    kind: str
    member: str


@dataclass(frozen=True)
class Layout:
    """The order of an array's axes in memory."""

    minor_to_major: Ints


@dataclass(frozen=True)
class Sharding:
    """For each axis of an array, the names of the mesh's axes over which it is split."""

    axes: tuple[tuple[str, ...] | None, ...]
    """None leaves an axis to the partitioner."""


@dataclass(frozen=True)
class ChannelsLast:
    """A convolution of ``[batch, *space, in]`` with ``[*window, in, out]``."""

    spatial_rank: int


@dataclass(frozen=True)
class Struct:
    """One of StableHLO's records. A subclass names its fields as StableHLO does."""

    keyword: ClassVar[str]


@dataclass(frozen=True)
class DotDimensions(Struct):
    keyword = "dot"
    lhs_batching_dimensions: Ints
    rhs_batching_dimensions: Ints
    lhs_contracting_dimensions: Ints
    rhs_contracting_dimensions: Ints


@dataclass(frozen=True)
class GatherDimensions(Struct):
    keyword = "gather"
    offset_dims: Ints
    collapsed_slice_dims: Ints
    start_index_map: Ints
    index_vector_dim: int


@dataclass(frozen=True)
class ScatterDimensions(Struct):
    keyword = "scatter"
    update_window_dims: Ints
    inserted_window_dims: Ints
    scatter_dims_to_operand_dims: Ints
    index_vector_dim: int


@dataclass(frozen=True)
class OutputOperandAlias(Struct):
    keyword = "output_operand_alias"
    output_tuple_indices: Ints
    operand_index: int
    operand_tuple_indices: Ints = ()


def int_pairs(pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(-1, 2)


def cse_key(attribute: Any) -> tuple[Any, ...]:
    """Equal for attributes that mean the same. Python's ``==`` confuses 1 and True, 0 and -0."""
    if isinstance(attribute, dict):
        return tuple((name, cse_key(value)) for name, value in attribute.items())
    if isinstance(attribute, list):
        return list, *map(cse_key, attribute)
    if isinstance(attribute, np.ndarray | np.generic | float):
        data = np.asarray(attribute)
        return type(attribute), data.dtype, data.shape, data.tobytes()
    return type(attribute), attribute
