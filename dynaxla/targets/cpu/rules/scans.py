"""Scans, one element after another as in ATen.

XLA's own scan adds in a tree, which is several times slower here, and lets a running total of
positive terms fall from one element to the next.
"""

import functools
import math

from dynaxla import hlo
from dynaxla.hlo import Value, reductions, shapes
from dynaxla.targets.cpu.native_loops import for_range, natively, read, write

_ACCUMULATORS = {hlo.f32: hlo.f64, hlo.c64: hlo.c128}
# The loop stores and reloads its total in each iteration, so it is unrolled to this many elements.
_ELEMENTS_A_STEP = 8
# A scan that does not round is the same in any order. Below this it is not worth compiling a loop.
_FEWEST_EXACT_ELEMENTS = 4096


@reductions.scan_buffer.on("cpu")
def scan_in_order(x: Value, axis: int, combiner: hlo.Combiner) -> Value:
    rounds = combiner in ("add", "multiply") and (x.dtype.is_float or x.dtype.is_complex)
    if x.volume < (1 if rounds else _FEWEST_EXACT_ELEMENTS):
        return reductions.scan_buffer.portable(x, axis, combiner)
    if x.dtype.widened is not x.dtype:
        return hlo.convert(scan_in_order(hlo.widen(x), axis, combiner), x.dtype)
    if order := shapes.physical_order([x]):
        scanned = scan_in_order(hlo.transpose(x, order), order.index(axis), combiner)
        return shapes.untranspose(scanned, order)
    dtype = _ACCUMULATORS.get(x.dtype, x.dtype) if rounds else x.dtype
    vector, inner = hlo.reshape(x, [x.volume]), math.prod(x.extent[axis + 1 :])
    return hlo.reshape(_scan(vector, x.extent[axis], inner, combiner, dtype), x.extent)


def _scan(x: Value, length: int, inner: int, combiner: hlo.Combiner, dtype: hlo.DType) -> Value:
    """`x` is a vector that holds ``[outer, length, inner]``. The totals are of type `dtype`."""
    unrolled = max(_ELEMENTS_A_STEP // inner, 1)
    whole = length - length % unrolled

    def advance(count: int, start: Value, total: Value, out: Value) -> list[Value]:
        for offset in range(count):
            place = [start + offset * inner]
            total = hlo.elementwise(combiner, total, hlo.convert(read(x, place, [inner]), dtype))
            out = write(out, place, hlo.convert(total, x.dtype))
        return [total, out]

    def scan_row(first: Value, out: Value) -> list[Value]:
        state = [hlo.broadcast_to(hlo.identity(combiner, dtype), [inner]), out]
        rest, step = first + whole * inner, functools.partial(advance, unrolled)
        state = for_range(first, rest, unrolled * inner, state, step)
        return advance(length - whole, rest, *state)[1:]

    def scan_rows() -> list[Value]:
        return for_range(0, x.extent[0], length * inner, [hlo.full(x.shape, 0, x.dtype)], scan_row)

    return natively(scan_rows)[0]
