"""All that differs by device. No module outside this package asks which device it is on."""

from collections.abc import Iterable

from dynaxla.errors import DynaxlaError, require
from dynaxla.ir.plan import Node, Plan, TensorType
from dynaxla.targets.base import Target
from dynaxla.targets.cpu.target import CPU
from dynaxla.targets.cuda import CUDA
from dynaxla.targets.portable import Portable

__all__ = ["HOST", "NATIVE", "Target", "device_of", "for_node", "named"]

HOST = "cpu"
"""The device of Python's numbers, and of the scalars that may accompany any other tensors."""
NATIVE: dict[str, Target] = {target.name: target for target in (CPU(), CUDA())}
"""The target that executes where the tensors live, by torch's device type."""
_BY_NAME = NATIVE | {Portable.name: Portable()}


def named(name: str) -> Target:
    return _BY_NAME[name]


def _devices(node: Node) -> Iterable[str]:
    return (v.type.device for v in (*node.results, *node.reads()) if isinstance(v.type, TensorType))


def device_of(node: Node) -> str:
    """Where the node's tensors live."""
    return next((device for device in _devices(node) if device != HOST), HOST)


def for_node(plan: Plan, node: Node) -> Target:
    """Where the node would execute. Raises `Unsupported` if its tensors have no values."""
    device = device_of(node)
    require(device != "meta", f"its tensors are on {device}")
    if (kind := device.partition(":")[0]) not in NATIVE:
        known = " and ".join(NATIVE)
        raise DynaxlaError(
            f"dynaxla runs on {known}, but {node.describe()} has tensors on {device}"
        )
    return named(plan.target or kind)
