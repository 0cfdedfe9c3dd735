"""Call a kernel of dynaxla/kernels from the module that is being built."""

import contextlib
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.errors import NeedsExact
from dynaxla.hlo import Value
from dynaxla.hlo.axes import is_interleaved, merge
from dynaxla.hlo.graph import Type
from dynaxla.ir.sizes import Dim, Size
from dynaxla.kernels import library
from dynaxla.kernels.tasks import Rows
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


def true_rows(dim: Dim) -> Rows:
    """Where an axis has its true elements, or at least all of them."""
    if isinstance(dim, Size) and is_interleaved(dim):
        last = max(i for i, factor in enumerate(dim.factors) if isinstance(factor, Size))
        runs, run = merge(dim.factors[:last]), merge(dim.factors[last:])
        return Rows(prefix(runs) * prefix(run), prefix(run), hlo.capacity(run))
    return Rows.first(hlo.capacity(dim))._replace(true=prefix(dim))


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
