"""Call a kernel of dynaxla/kernels from the module that is being built."""

import contextlib
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.errors import NeedsExact
from dynaxla.hlo import Value
from dynaxla.hlo.axes import is_interleaved
from dynaxla.hlo.graph import Type
from dynaxla.ir.sizes import Dim
from dynaxla.kernels import library
from dynaxla.kernels.tiles import Tile
from dynaxla.lowering.context import settings


def tile() -> Tile | None:
    """None if this module must be plain StableHLO."""
    return library.best_tile() if settings().kernels else None


def prefix(dim: Dim) -> Dim:
    """How far along an axis of a buffer its true elements reach."""
    # The autotuner times a form in a module that knows no true sizes.
    if hlo.builder().symbols and not is_interleaved(dim):
        with contextlib.suppress(NeedsExact):
            hlo.size_value(dim)
            return dim
    return hlo.capacity(dim)


def call(
    kernel: library.Kernel, sizes: tuple[Any, ...], operands: Sequence[Value], *results: Type
) -> list[Value]:
    """Operands and results are row-major buffers, which the kernel trusts `sizes` to describe.

    A size may be symbolic, or a scalar value.
    """
    assert len(operands) + len(results) <= kernel.buffer_count
    flat = library.flattened(sizes)
    vector = hlo.constant([size if isinstance(size, int) else 0 for size in flat], hlo.i64)
    for position, size in enumerate(flat):
        if not isinstance(size, int):
            is_here = hlo.eq(hlo.iota(vector.shape, 0, hlo.i32), position)
            vector = hlo.where(is_here, hlo.as_value(size, hlo.i64), vector)
    return hlo.custom_call(library.target_of(kernel), [vector, *operands], results)
