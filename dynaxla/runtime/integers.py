"""Whether a call's Python ints are in the ranges in which XLA computes as eager does."""

from dynaxla.ir import integer_limits
from dynaxla.ir.plan import Segment
from dynaxla.runtime import aten
from dynaxla.runtime.aten import Slots


class IntegerRanges:
    def __init__(self, segment: Segment) -> None:
        self.symbols = {name: info.var.index for name, info in segment.symbols.items()}
        self.expressions = integer_limits.expressions(segment)
        self.limits = [
            (aten.reader(number, segment.symbols), lowest, highest)
            for number, lowest, highest in integer_limits.limits(segment)
        ]
        self.safe = -1
        """No expression overflows while every symbol's absolute value is at most this."""

    @staticmethod
    def of(segment: Segment) -> "IntegerRanges | None":
        has_ints = segment.symbols or any(var.type is int for var in segment.inputs)
        return IntegerRanges(segment) if has_ints else None

    def hold(self, slots: Slots) -> bool:
        for read, lowest, highest in self.limits:
            if not lowest <= read(slots) <= highest:
                return False
        for index in self.symbols.values():
            if abs(slots[index]) > self.safe:
                return self._fits_int64(slots)
        return True

    def _fits_int64(self, slots: Slots) -> bool:
        values = {name: abs(slots[index]) for name, index in self.symbols.items()}
        if (largest := max(values.values())) > integer_limits.INT64.max:
            return False
        roomy = min(2 * largest, integer_limits.INT64.max)
        if integer_limits.fit_int64(self.expressions, dict.fromkeys(values, roomy)):
            self.safe = roomy
            return True
        return integer_limits.fit_int64(self.expressions, values)
