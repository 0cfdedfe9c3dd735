"""Read and write a `Window` of a buffer, in the module being built."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.hlo import Value, padding, static
from dynaxla.ir.sizes import Dim
from dynaxla.runtime.resident.windows import Edge, Window

Numbers = Sequence[Value]


def _places(window: Window, shape: Sequence[Dim], numbers: Numbers) -> Value:
    """Of each element, in the flat buffer."""
    offset, *rest = numbers
    address = hlo.broadcast_to(offset, shape)
    for axis, stride in enumerate(rest[: len(shape)]):
        address = address + hlo.iota(shape, axis) * stride
    place, step = hlo.full(shape, 0, hlo.i64), 1
    for length, extent in zip(rest[len(shape) :][::-1], window.runs[:0:-1], strict=True):
        place = place + hlo.remainder(address, length) * step
        address, step = hlo.divide(address, length), step * extent
    return place + address * step


def _spans(
    edges: Sequence[Edge], shape: Sequence[Dim], numbers: Numbers
) -> list[tuple[Dim | Value, Dim]]:
    starts = iter(numbers)
    return [
        (next(starts) if edge.is_shifted else 0, 1 if edge.axis is None else shape[edge.axis])
        for edge in edges
    ]


def read(buffer: Value, window: Window, shape: Sequence[Dim], numbers: Numbers) -> Value:
    if window.edges is None:
        flat = static.reshape(buffer, [buffer.volume])
        return hlo.take(flat, [_places(window, shape, numbers)], [0])
    x = static.reshape(buffer, [edge.extent for edge in window.edges])
    for position, (start, length) in enumerate(_spans(window.edges, shape, numbers)):
        x = hlo.narrow(x, position, start, length)
    axes = [edge.axis for edge in window.edges if edge.axis is not None]
    x = static.reshape(x, [shape[axis] for axis in axes])
    x = hlo.transpose(x, [axes.index(axis) for axis in sorted(axes)])
    if math.prod(map(hlo.capacity, shape)) == x.volume:
        return static.reshape(x, shape)
    return hlo.broadcast_in_dim(x, shape, sorted(axes))


def write(buffer: Value | None, window: Window, x: Value, numbers: Numbers) -> Value:
    """The new buffer. Without an old one, what lies outside the window is zero."""
    if buffer is None:
        buffer = hlo.full(window.extent, 0, x.dtype)
    x = hlo.compact(x, range(x.ndim))
    if (edges := window.edges) is None:
        flat = static.reshape(buffer, [buffer.volume])
        return static.reshape(
            hlo.put(flat, [_places(window, x.shape, numbers)], [0], x), window.extent
        )
    spans, axes = _spans(edges, x.shape, numbers), [e.axis for e in edges if e.axis is not None]
    # Along any other axis, all elements are one and the same.
    others = [axis for axis in range(x.ndim) if axis not in axes]
    for axis in others:
        x = hlo.narrow(x, axis, 0, 1)
    x = static.reshape(hlo.transpose(x, axes + others), [length for _, length in spans])
    for position, edge in enumerate(edges):
        if edge.is_covered:
            x = padding.fit(x, position, edge.extent)

    def into(old: Value, positions: list[int]) -> Value:
        if not positions:
            return x
        position, (start, length) = positions[0], spans[positions[0]]
        inner = into(hlo.narrow(old, position, start, length), positions[1:])
        return hlo.update_slice(old, position, start, inner)

    partial = [position for position, edge in enumerate(edges) if not edge.is_covered]
    reshaped = static.reshape(buffer, [edge.extent for edge in edges])
    return static.reshape(into(reshaped, partial), window.extent)
