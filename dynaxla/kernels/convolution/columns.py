"""How output channels fill the vectors of a tile. A panel is as many of them as a tile has.

Mostly a panel lies within one group, and each input is broadcast to all its lanes. Narrow groups,
above all those of a depthwise convolution, lie side by side instead, and each lane picks its input.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from dynaxla.kernels.code import Code, Int, Value, ceil_div
from dynaxla.kernels.tiles import Tile

BLOCK = 288
"""The most pairs of a tap and an input channel whose row of a panel is on the stack at a time."""
# A tile with fewer rows would load more weights than the second-level cache can deliver.
_FEWEST_ROWS = 6


class Channels(NamedTuple):
    groups: Any
    inputs: Any
    """Of each group."""
    outputs: Any


class Panel(NamedTuple):
    group: Int
    column: Int
    """The first, within its group."""
    width: Int
    """The last of a group may have fewer columns than a tile."""
    output: Int
    """The first column, among those of all groups."""
    input: Int
    """The first channel that it reads."""


@dataclass(frozen=True)
class Columns:
    lanes: int
    vectors: int
    narrow_group: int
    """The channels in each of the groups that lie side by side, or else zero."""

    @staticmethod
    def of(tile: Tile, channels: Channels) -> "Columns":
        (groups, inputs, outputs), lanes = channels, tile.lanes
        most = tile.rows * tile.columns // _FEWEST_ROWS
        is_narrow = inputs == outputs < lanes <= groups * outputs and lanes % outputs == 0
        if is_narrow:
            most = min(most, groups // lanes) if outputs == 1 else 1
        total = groups * outputs if is_narrow else outputs
        # Reading its inputs costs a panel about as much as half a vector more.
        vectors = min(range(most, 0, -1), key=lambda n: ceil_div(total, n * lanes) * (n + 0.5))
        return Columns(lanes, vectors, outputs if is_narrow else 0)

    @property
    def name(self) -> str:
        return f"v{self.vectors}g{self.narrow_group}"

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def regrouped(self, channels: Channels) -> Channels:
        """As kernels count them: groups that lie side by side are one."""
        groups, inputs, outputs = channels
        return Channels(1, inputs, groups * outputs) if self.narrow_group else channels

    def panels(self, channels: Channels) -> Any:
        return channels.groups * ((channels.outputs + self.width - 1) // self.width)

    def panel(self, channels: Channels, number: Int) -> Panel:
        code, each = number.code, (channels.outputs + self.width - 1) // self.width
        group, column = number // each, number % each * self.width
        if self.narrow_group:
            # It loads whole vectors of inputs, so the last steps back, and repeats some columns.
            column = code.minimum(column, channels.outputs - self.width)
        count = code.minimum(channels.outputs - column, self.width)
        first_input = column if self.narrow_group else group * channels.inputs
        return Panel(group, column, count, group * channels.outputs + column, first_input)

    def picked(self, code: Code, x: Value, channel: int) -> Value:
        """In each lane, that input channel of the lane's narrow group."""
        starts = (lane - lane % self.narrow_group for lane in range(self.lanes))
        return code.shuffle(x, x, [start + channel for start in starts])
