"""Copy a block of a panel's weights to the stack, from whichever order they are stored in."""

from typing import Any, NamedTuple

from dynaxla.kernels import vectors
from dynaxla.kernels.code import Code, Int, Pointer, f32
from dynaxla.kernels.convolution.columns import BLOCK, Columns, Panel
from dynaxla.kernels.convolution.windows import Windows
from dynaxla.kernels.vectors import Span


class Strides(NamedTuple):
    """One of the last three is 1. If there are several phases, it must not be the tap's alone."""

    size: Any
    """Of the whole buffer."""
    group: Any
    column: Any
    channel: Any
    tap: Any


class Block:
    """[taps, channels, width]. Lanes after the panel's last column hold anything."""

    def __init__(self, code: Code, columns: Columns, weights: Pointer, strides: Strides) -> None:
        self.code, self.columns, self.weights, self.strides = code, columns, weights, strides
        self.staged = code.on_stack(f32, BLOCK * columns.width)

    def stage(self, panel: Panel, windows: Windows, taps: Int, first: Int, channels: Int) -> None:
        code, strides, columns = self.code, self.strides, self.columns
        corner = panel.group * strides.group + panel.column * strides.column
        corner = corner + first * strides.channel
        with code.if_else(strides.column.equals(1)) as (side_by_side, apart):
            with side_by_side:
                for span in Span.cases(panel.width, columns.lanes, columns.vectors):
                    with code.loop(0, taps) as tap, code.loop(0, channels) as channel:
                        at = corner + windows.number(tap) * strides.tap + channel * strides.channel
                        into = self.staged + (tap * channels + channel) * columns.width
                        into.store_all(span.load(self.weights + at))
            with apart, code.if_then(taps > 0):
                # A run is contiguous: the channels of one tap, or the taps of one channel.
                by_tap = strides.channel.equals(1)
                length, step = code.choose(by_tap, channels, taps), code.choose(by_tap, 1, channels)
                with code.loop(0, code.choose(by_tap, taps, channels)) as run:
                    tap, channel = code.choose(by_tap, run, 0), code.choose(by_tap, 0, run)
                    at = corner + windows.number(tap) * strides.tap + channel * strides.channel
                    into = self.staged + (tap * channels + channel) * columns.width
                    with code.loop(0, panel.width, columns.lanes) as column:
                        start, count = at + column * strides.column, panel.width - column
                        self._transpose(start, length, count, into + column, step * columns.width)

    def _transpose(self, start: Int, length: Int, count: Int, into: Pointer, step: Int) -> None:
        """A run of each of a vector's columns, of which `count` may be fewer than it has lanes."""
        code, lanes, stride = self.code, self.columns.lanes, self.strides.column
        count = code.minimum(count, lanes)
        with code.loop(0, length, lanes) as first:
            source, stop = self.weights + start + first, code.minimum(length - first, lanes)
            # Reading past a run, or past the last column, does no harm within the buffer.
            is_within = start + first + stride * (lanes - 1) + lanes <= self.strides.size
            with code.if_else(is_within) as (by_vectors, one_by_one):
                with by_vectors:
                    runs = [(source + stride * i).load(lanes) for i in range(lanes)]
                    for i, row in enumerate(vectors.transposed(code, runs)):
                        with code.if_then(stop > i):
                            (into + (first + i) * step).store(row)
                with one_by_one, code.loop(0, stop) as k:
                    row = into + (first + k) * step
                    row.clear(4 * lanes)
                    with code.loop(0, count) as lane:
                        (row + lane).store((source + lane * stride + k).load())
