"""Large ops on which XLA:CPU stays far behind ATen, whatever form we give them.

Leaving a segment costs about as much as a pass over the op's operands, and loses fusion. So an op
is listed from the size at which `make bench ARGS="ops op-db"` finds it over twice as slow.
"""

from collections.abc import Callable

from dynaxla.ir.plan import Node

Condition = Callable[[Node], bool]

_LARGE = 2**17
_SLOW: dict[str, Condition] = {}


def _delegate(names: str, when: Condition = lambda node: True) -> None:
    _SLOW.update({f"aten.{name}": when for name in names.split()})


def is_faster_in_aten(node: Node, elements: int) -> bool:
    """`elements` is the size of its largest tensor."""
    return elements >= _LARGE and node.op.packet in _SLOW and _SLOW[node.op.packet](node)


_delegate("cummax cummin")
