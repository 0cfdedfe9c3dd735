"""Booleans as bytes. To torch any byte but zero is true; XLA counts on 0 and 1."""

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.attributes import Enum
from dynaxla.hlo.graph import emit

# With its type spelled out, this comparison is told apart from any that a program makes.
_NONZERO = {
    "comparison_direction": Enum("comparison_direction", "GT"),
    "compare_type": Enum("comparison_type", "UNSIGNED"),
}
_VIEWS = ("reshape", "transpose", "slice", "dynamic_slice", "broadcast_in_dim")


def from_bytes(raw: Value) -> Value:
    return emit("compare", [raw, hlo.full(raw.shape, 0, hlo.u8)], raw.shape, hlo.pred, _NONZERO)


def normalized(x: Value) -> Value:
    """A tensor from torch's memory, with each true boolean made 1."""
    return from_bytes(hlo.convert(x, hlo.u8)) if x.dtype is hlo.pred else x


def to_bytes(x: Value) -> Value:
    """The bytes behind `x`, which are the original ones if it is only a view of them."""
    op = x.op
    if op.name == "compare" and op.attributes == _NONZERO:
        return op.operands[0].labelled(x.shape)
    if op.name in _VIEWS:
        operands = [to_bytes(y) if y.dtype is hlo.pred else y for y in op.operands]
        return emit(op.name, operands, x.shape, hlo.u8, op.attributes)
    return hlo.convert(x, hlo.u8)
