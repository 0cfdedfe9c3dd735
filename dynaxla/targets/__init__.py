"""How code is made for each platform. Only this package and devices/ ask which one it is."""

import functools
from collections.abc import Iterable

from dynaxla.compat.pjrt import Axes
from dynaxla.errors import DynaxlaError, require
from dynaxla.ir.plan import Node, Plan, TensorType
from dynaxla.options import Options
from dynaxla.targets.base import Target
from dynaxla.targets.cpu.target import CPU
from dynaxla.targets.cuda.target import CUDA
from dynaxla.targets.pjrt.plugin import Plugin
from dynaxla.targets.pjrt.target import Remote
from dynaxla.targets.portable import Portable

__all__ = [
    "HOST",
    "NATIVE",
    "RESIDENT",
    "RESIDENT_TYPE",
    "Target",
    "device_of",
    "for_node",
    "named",
    "requested",
    "spans_devices",
]

HOST = "cpu"
"""The device of Python's numbers, and of the scalars that may accompany any other tensors."""
NATIVE: dict[str, Target] = {target.name: target for target in (CPU(), CUDA())}
"""The target that executes where the tensors live, by torch's device type."""
RESIDENT_TYPE = "pjrt"
"""torch's name for the kind of device that `dynaxla.device` makes."""
RESIDENT: dict[str, Target] = {}
"""The target of each such device, by its name in torch."""
_BY_NAME = NATIVE | {Portable.name: Portable()}


@functools.cache
def named(name: str) -> Target:
    """A remote one's name says all about it, as in ``pjrt tpu data=2 model=4``."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    kind, device, *axes = name.split()
    mesh = tuple((axis.partition("=")[0], int(axis.partition("=")[2])) for axis in axes)
    platform = device.partition(":")[0]
    # The CPU plays an accelerator here, and XLA could not partition the CPU's own forms.
    compiler = _BY_NAME[Portable.name] if platform == HOST else NATIVE.get(platform)
    return Remote(name, device, mesh, compiler or Plugin(platform), kind == "resident")


def remote_name(device: str, mesh: Axes, is_resident: bool = False) -> str:
    return " ".join(["resident" if is_resident else "pjrt", device, *(f"{a}={n}" for a, n in mesh)])


def requested(options: Options) -> str:
    """The name of the target that the options ask for, if they ask for one."""
    if options.preview and not options.mesh and options.device.partition(":")[0] in NATIVE:
        return options.device.partition(":")[0]
    if not options.device and not options.mesh:
        return ""
    return remote_name(options.device or HOST, options.mesh)


def _devices(node: Node) -> Iterable[str]:
    return (v.type.device for v in (*node.results, *node.reads()) if isinstance(v.type, TensorType))


def device_of(node: Node) -> str:
    """Where the node's tensors live."""
    return next((device for device in _devices(node) if device != HOST), HOST)


def spans_devices(node: Node) -> bool:
    """Only a scalar on the host may accompany the tensors of another device."""
    read = [v for v in node.reads() if isinstance(v.type, TensorType)]
    placed = [*node.results, *(v for v in read if v.tensor.shape or v.tensor.device != HOST)]
    return len({v.type.device for v in placed if isinstance(v.type, TensorType)}) > 1


def for_node(plan: Plan, node: Node) -> Target:
    """Where the node would execute. Raises `Unsupported` if its tensors have no values."""
    device = device_of(node)
    require(device != "meta", f"its tensors are on {device}")
    if device in RESIDENT and not plan.target:
        return RESIDENT[device]
    if (kind := device.partition(":")[0]) not in NATIVE and device not in RESIDENT:
        known = " and ".join(NATIVE)
        raise DynaxlaError(
            f"dynaxla runs on {known}, but {node.describe()} has tensors on {device}"
        )
    target = named(plan.target or kind)
    if device in RESIDENT and not isinstance(target, Remote):
        return target
    if isinstance(target, Remote) and kind != HOST:
        if target.platform == kind and not target.mesh:
            return NATIVE[kind]
        raise DynaxlaError(
            "the options 'device' and 'mesh' are for tensors on the CPU, "
            f"but {node.describe()} has tensors on {device}"
        )
    return target
