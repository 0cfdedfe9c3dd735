"""Where the taps of each window lie in an input of ``[batch, *space, channels]``.

Along an axis, tap k of output p reads position ``(p * stride + origin + k * dilation) / spread``
if that is whole. Only a transposed convolution has a spread. Outputs that agree modulo the spread
form a phase, and share their taps, so that no work is spent on the holes between inputs.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from dynaxla.kernels.code import Code, Int, Pointer, Variable, ceil_div, f32, i32, i64

MOST_TAPS = 64
"""In the table at one time."""
MOST_TILE_ROWS = 8
_TABLE_ENTRIES = 8192
# The table is written this many entries at a time, which may reach past the last row.
_LANES = MOST_TILE_ROWS
_OUTSIDE = -1


class Axis(NamedTuple):
    """A length is the true one, and an extent includes the buffer's padding, which is not read."""

    length: Any = 1
    extent: Any = 1
    out_length: Any = 1
    out_extent: Any = 1
    taps: Any = 1
    stride: Any = 1
    origin: Any = 0
    dilation: Any = 1
    spread: Any = 1
    period: Any = 1
    """Every so many taps belong to the same phase."""

    def transposed(self) -> "Axis":
        """Of the convolution that takes this one's outputs back to its inputs."""
        return Axis(
            *(self.out_length, self.out_extent, self.length, self.extent, self.taps),
            origin=-self.origin,
            dilation=-self.dilation,
            spread=self.stride,
            period=self.stride // math.gcd(self.stride, self.dilation),
        )


class Geometry(NamedTuple):
    batch: Any
    batch_extent: Any
    pitch: Any
    """The elements from one position of the input to the next."""
    out_pitch: Any
    z: Axis
    y: Axis
    x: Axis

    @staticmethod
    def of(batch: Any, extent: int, pitch: int, out_pitch: int, axes: Sequence[Axis]) -> "Geometry":
        return Geometry(batch, extent, pitch, out_pitch, *[Axis()] * (3 - len(axes)), *axes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.z, self.y, self.x

    @property
    def taps(self) -> Any:
        return _product(axis.taps for axis in self.axes)

    @property
    def phases(self) -> int:
        return math.prod(axis.spread for axis in self.axes)

    @property
    def most_taps(self) -> int:
        """Of any one phase."""
        return math.prod(ceil_div(axis.taps, axis.period) for axis in self.axes)

    @property
    def most_rows(self) -> int:
        """Of any one phase."""
        return self.batch_extent * math.prod(ceil_div(a.out_extent, a.spread) for a in self.axes)

    @property
    def fits(self) -> bool:
        """Whether the table's 32 bits hold every position."""
        inputs = self.pitch * math.prod(axis.extent for axis in self.axes)
        outputs = self.out_pitch * math.prod(axis.out_extent for axis in self.axes)
        x = self.x
        reach = x.out_extent * x.stride + abs(x.origin) + x.taps * abs(x.dilation)
        return max(self.batch_extent * max(inputs, outputs), reach) < 2**31


def most_table_rows(taps: int) -> int:
    return _TABLE_ENTRIES // (taps + 1) - _LANES


def _product(numbers: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, numbers)


def _digits(number: Int, bases: Sequence[Int]) -> list[Int]:
    """The most significant comes first, and has no base."""
    digits = []
    for base in reversed(bases):
        digits.append(number % base)
        number = number // base
    return [number, *reversed(digits)]


class _Phase:
    """Along one axis. Its tap j of its output m reads ``m * stride + shift + j * shift_step``."""

    def __init__(self, code: Code, axis: Axis, first_output: Int) -> None:
        def place(tap: Int) -> Int:
            return first_output * axis.stride + axis.origin + tap * axis.dilation

        first = Variable(code, axis.taps.value)
        with code.loop(0, code.minimum(axis.taps, axis.period)) as tap:
            is_whole = Int(code, code.srem(place(tap).value, axis.spread.value)).equals(0)
            first.value = code.select(is_whole, tap.value, first.value)
        self.axis, self.first_output, self.first_tap = axis, first_output, Int(code, first.value)
        self.outputs = (axis.out_length + axis.spread - 1 - first_output) // axis.spread
        self.taps = (axis.taps + axis.period - 1 - self.first_tap) // axis.period
        self.shift, self.shift_step = (
            Int(code, code.sdiv(distance.value, axis.spread.value))
            for distance in (place(self.first_tap), axis.period * axis.dilation)
        )


class Windows:
    """The table, for a few taps and up to `most_rows` rows of one phase."""

    def __init__(self, code: Code, geometry: Geometry, phase: Int, most_rows: Int) -> None:
        self.code, self.geometry = code, geometry
        firsts = _digits(phase, [axis.spread for axis in geometry.axes[1:]])
        self._phases = [_Phase(code, *pair) for pair in zip(geometry.axes, firsts, strict=True)]
        self.taps: Int = _product(phase.taps for phase in self._phases)
        self.image_rows: Int = _product(phase.outputs for phase in self._phases)
        # A line for the outputs, and then one for each tap.
        self._table, self._line = code.on_stack(i32, _TABLE_ENTRIES), most_rows + _LANES
        # For each tap: its number in the whole window, and its shift along each axis.
        self._chosen = code.on_stack(i64, 4 * MOST_TAPS)

    def choose_taps(self, first: Int, count: Int) -> None:
        """The other methods number them from zero."""
        with self.code.loop(0, count) as tap:
            number = Int(self.code, i64(0))
            indices = _digits(first + tap, [phase.taps for phase in self._phases[1:]])
            for field, (phase, j) in enumerate(zip(self._phases, indices, strict=True), 1):
                number = number * phase.axis.taps + phase.first_tap + j * phase.axis.period
                (self._chosen + tap * 4 + field).store((phase.shift + j * phase.shift_step).value)
            (self._chosen + tap * 4).store(number.value)

    def number(self, tap: Int) -> Int:
        return Int(self.code, (self._chosen + tap * 4).load())

    def locate(self, first: Int, count: Int, taps: Int) -> None:
        """Fill the table for `count` rows. A whole tile of rows after them reads only zeros."""
        code, done = self.code, Variable(self.code, i64(0))
        with code.while_(lambda: Int(code, done.value) < count):
            row = Int(code, done.value)
            image, *place = _digits(first + row, [phase.outputs for phase in self._phases])
            run = code.minimum(count - row, self._phases[-1].outputs - place[-1])
            self._locate_outputs(self._table + row, run, image, place)
            with code.loop(0, taps) as tap:
                self._locate_inputs(self._line_of(tap) + row, run, image, place, tap)
            done.value = (row + run).value
        with code.loop(0, taps) as tap:
            (self._line_of(tap) + count).store(ir.VectorType(i32, _LANES)(_OUTSIDE))

    def _line_of(self, tap: Int) -> Pointer:
        return self._table + (tap + 1) * self._line

    def _vector(self, first: Int, step: Int | None = None) -> Any:
        code = self.code
        vector = code.splat(code.trunc(first.value, i32), _LANES)
        if step is None:
            return vector
        return code.add(vector, code.mul(self._vector(step), vector.type(list(range(_LANES)))))

    def _locate_outputs(self, into: Pointer, run: Int, at: Int, place: list[Int]) -> None:
        for phase, m in zip(self._phases, place, strict=True):
            at = at * phase.axis.out_extent + phase.first_output + m * phase.axis.spread
        pitch, spread = self.geometry.out_pitch, self.geometry.x.spread
        with self.code.loop(0, run, _LANES) as i:
            (into + i).store(self._vector((at + i * spread) * pitch, spread * pitch))

    def _locate_inputs(self, into: Pointer, run: Int, at: Int, place: list[Int], tap: Int) -> None:
        code, pitch, across = self.code, self.geometry.pitch, self.geometry.x
        *outer, start = (
            m * axis.stride + Int(code, (self._chosen + tap * 4 + field).load())
            for field, (axis, m) in enumerate(zip(self.geometry.axes, place, strict=True), 1)
        )
        length = across.length
        for axis, position in zip(self.geometry.axes, outer, strict=False):
            at = at * axis.extent + position
            # As unsigned numbers, those before the start are too large as well.
            is_inside = code.icmp_unsigned("<", position.value, axis.length.value)
            length = code.choose(is_inside, length, 0)
        with code.loop(0, run, _LANES) as i:
            positions = self._vector(start + i * across.stride, across.stride)
            pixels = code.add(positions, self._vector(at * across.extent))
            offsets = code.mul(pixels, self._vector(pitch))
            is_inside = code.icmp_unsigned("<", positions, self._vector(length))
            (into + i).store(code.select(is_inside, offsets, offsets.type(_OUTSIDE)))

    def output(self, row: Int) -> Int:
        return Int(self.code, self.code.sext((self._table + row).load(), i64))

    def input(self, tap: Int, row: Int, x: Pointer, zeros: Pointer) -> Pointer:
        """Into `x`, or `zeros` if the tap falls outside the image."""
        code = self.code
        offset = Int(code, code.sext((self._line_of(tap) + row).load(), i64))
        chosen = code.select(offset < 0, zeros.value, (x + offset).value)
        chosen.set_metadata("unpredictable", code.module.add_metadata([]))
        return Pointer(code, chosen, f32)
