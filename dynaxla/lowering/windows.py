"""What convolution and pooling share: channels-last order and sliding windows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim


@hlo.overridable
def channels_last(x: Value) -> Value:
    return hlo.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return hlo.move_axis(x, -1, 1)


@dataclass(frozen=True)
class Window:
    """A window sliding over the spatial axes of ``[batch, *space, channels]``."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    def along(self, axis: int) -> "Window":
        """The part of this window that slides along one spatial axis."""
        fields = (self.kernel, 1), (self.stride, 1), (self.padding, 0), (self.dilation, 1)
        return Window(*(hlo.replaced([rest] * len(own), axis, own[axis]) for own, rest in fields))

    def margins(self, lengths: Sequence[Dim], counts: Sequence[Dim]) -> list[tuple[int, Dim]]:
        """The padding before and after each axis under which `counts` windows fit."""
        return [
            (pad, sizes.maximum((count - 1) * stride + span - pad - length, 0))
            for length, count, stride, span, pad in zip(
                lengths, counts, self.stride, self.spans, self.padding, strict=True
            )
        ]

    def padded(self, x: Value, counts: Sequence[Dim], fill: hlo.Number) -> Value:
        return hlo.pad(x, fill, [(0, 0), *self.margins(x.shape[1:-1], counts), (0, 0)])

    def taps(
        self, x: Value, counts: Sequence[Dim], fill: hlo.Number
    ) -> Iterator[tuple[tuple[int, ...], Value]]:
        """For each position in the kernel, the element of `x` there in every window."""
        padded = self.padded(x, counts, fill)
        for tap in itertools.product(*map(range, self.kernel)):
            shifted = padded
            for axis, (offset, count) in enumerate(zip(tap, counts, strict=True)):
                start = offset * self.dilation[axis]
                shifted = hlo.narrow(shifted, axis + 1, start, count, self.stride[axis])
            yield tap, shifted
