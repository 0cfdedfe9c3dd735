"""Loops over single elements, as plain machine code.

XLA:CPU's runtime dispatches every op of every iteration separately, unless the loop is in a call
that is marked to become one kernel. All of this ignores padding, and clamps a start out of range.
"""

from collections.abc import Callable, Sequence

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.graph import emit, emit_many, region

Index = Value | int

_ONE_KERNEL = {"mhlo.frontend_attributes": {"xla_cpu_small_call": "true", "inlineable": "false"}}


def natively(body: Callable[[], Sequence[Value]]) -> list[Value]:
    """Run `body` as one kernel, on one thread. It may hold only loops, slices and arithmetic."""
    results = hlo.function([], body)()
    call = results[0].op
    call.attributes = {**call.attributes, **_ONE_KERNEL}
    return results


def _starts(starts: Sequence[Index]) -> list[Value]:
    return [hlo.as_value(start, hlo.i64) for start in starts]


def read(x: Value, starts: Sequence[Index], shape: Sequence[int]) -> Value:
    attributes = {"slice_sizes": tuple(shape)}
    return emit("dynamic_slice", [x, *_starts(starts)], shape, x.dtype, attributes)


def write(x: Value, starts: Sequence[Index], block: Value) -> Value:
    assert x.dtype.widened is x.dtype, "XLA would convert all of a narrow float for each write"
    return emit("dynamic_update_slice", [x, block, *_starts(starts)], x.shape, x.dtype)


def element(vector: Value, index: Index) -> Value:
    return hlo.reshape(read(vector, [index], [1]), ())


def with_element(vector: Value, index: Index, value: Value) -> Value:
    return write(vector, [index], hlo.reshape(value, [1]))


def for_range(
    start: Index,
    stop: Index,
    step: int,
    state: Sequence[Value],
    body: Callable[..., Sequence[Value]],
) -> list[Value]:
    """``for i in range(start, stop, step): state = body(i, *state)``"""
    if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
        return list(body(hlo.as_value(start, hlo.i64), *state) if start < stop else state)
    carried = [hlo.as_value(start, hlo.i64), *state]
    types = [(value.shape, value.dtype) for value in carried]
    regions = [
        region(types, lambda i, *_: i < stop),
        region(types, lambda i, *rest: [i + step, *body(i, *rest)]),
    ]
    return emit_many("while", carried, types, regions=regions)[1:]
