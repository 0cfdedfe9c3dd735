"""How each operand of a segment reaches its device."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dynaxla.compat import xla
from dynaxla.devices.transfer import BufferSpec, ToXla
from dynaxla.ir.plan import Var

Slots = list[Any]
Feed = Callable[[Slots, list[xla.Buffer]], object]
"""Fills in some of an execution's buffers, and returns what must live until that has ended."""


class Operand(NamedTuple):
    position: int
    var: Var
    spec: BufferSpec
    to_xla: ToXla
