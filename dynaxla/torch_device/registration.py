"""Make the devices, and tell torch of them when the first is asked for."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dynaxla import options
from dynaxla.compat import operators, private_use
from dynaxla.devices import forks, resident
from dynaxla.devices.resident import OutlinedDevice, ResidentDevice
from dynaxla.errors import DynaxlaError, OptionError
from dynaxla.ir import traits
from dynaxla.lowering import all_rules  # noqa: F401
from dynaxla.lowering.table import RULES
from dynaxla.runtime.resident import batches
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Held
from dynaxla.targets import HOST, RESIDENT_TYPE
from dynaxla.torch_device import (
    autocast,
    checkpoints,
    composites,
    host,
    kernels,
    module,
    optimizers,
)
from dynaxla.torch_device.dispatch import Kernel

_libraries: list[torch.library.Library] = []
"""A kernel stays registered for as long as its library lives."""
_made: dict[tuple[Any, ...], ResidentDevice] = {}
latest_mesh: list[ResidentDevice] = []
"""What `shard` moves tensors to."""


def _ruled() -> Iterator[tuple[Any, Kernel]]:
    """All but those that torch composes of others for any device, gradients included."""
    for name in RULES:
        if not name.startswith("aten."):
            continue
        try:
            op = operators.named(name)
        except AttributeError:
            continue
        facts = traits.of(op)
        names = [parameter.name for parameter in op.parameters]
        # Such as `zeros_like`, whose result may be on another device than its operand.
        is_like = "device" in names and "self" in names
        is_special = facts.view or facts.host or facts.uninitialized or facts.addresses_storage
        # A step without results would never run, nor so its check.
        if is_special or is_like or (op.returns_nothing and not op.written):
            continue
        for form in [op.function, *private_use.writing_forms(op.function)]:
            if not private_use.has_kernel(form, "CompositeImplicitAutograd"):
                yield form, Kernel(form, op.function)


def _restore(storage: Any, location: str) -> Any:
    """For ``torch.load``. The bytes are uploaded when a tensor has given them a type."""
    if not location.startswith(RESIDENT_TYPE):
        return None
    owner = host.owner_of(torch.device(location))
    restored = storages.allocate(owner, Held.exactly(torch.uint8, [storage.nbytes()]))
    restored.on_host = torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage).clone()
    return restored.in_torch()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    # A closure runs the model, perhaps many times.
    if not torch.compiler.is_compiling() and not any([*args[1:], *kwargs.values()]):
        batches.optimizing_thread = threading.get_ident()


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        with storages.lock, private_use.without_modes():
            batches.end()


def _at_exit() -> None:
    """XLA crashes if the process is torn down while it executes."""
    if not forks.xla_is_lost:
        with contextlib.suppress(RuntimeError):
            storages.wait_for_all()


def _register_kernels() -> None:
    own, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([own, others])
    views = {op: private_use.metadata_only(op) for op in kernels.VIEWS}
    for op, kernel in (dict(_ruled()) | views | kernels.KERNELS | optimizers.KERNELS).items():
        own.impl(op, kernel, private_use.KEY)
    others.fallback(host.fallback, private_use.KEY)
    others.fallback(torch.library.fallthrough_kernel, f"Autocast{private_use.KEY}")
    for op, cast in autocast.kernels():
        own.impl(op, cast, f"Autocast{private_use.KEY}")
    for key in (private_use.KEY, f"Autograd{private_use.KEY}"):
        for name, composite in composites.KERNELS.items():
            own.impl(name, composite, key)
    # A DataLoader would now ask this device for pinned memory, and it has no allocator.
    private_use.replace_cpu_kernel(own, "_pin_memory", lambda x, device=None: x.clone())


@functools.cache
def _register() -> None:
    if holder := private_use.holder():
        raise DynaxlaError(
            f"torch has room for one device of another package's, and {holder!r} has taken it. "
            "Keep the tensors on the CPU, and compile with options={'device': ...} instead"
        )
    private_use.take(RESIDENT_TYPE, module)
    _register_kernels()
    resident.generator.manual_seed(torch.initial_seed())
    torch.serialization.register_package(1, lambda storage: None, _restore)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    atexit.register(_at_exit)


def device(
    platform: str, mesh: Mapping[str, int] | None = None, *, preview: bool = False
) -> torch.device:
    """A ``torch.device`` whose tensors live on that PJRT platform, such as "tpu" or "cuda:1".

    "cpu" is a stand-in that really copies. With a `mesh`, such as ``{"data": 4}``, they live on
    that many devices of all processes: see `shard`. With `preview` the devices need not exist, and
    tensors have no values: see `dynaxla.preview`.
    """
    if not isinstance(platform, str | torch.device) or not str(platform).strip():
        raise OptionError(
            f"device takes the name of a PJRT platform, such as 'tpu', not {platform!r}"
        )
    chosen = options.resolve({"device": platform, "mesh": mesh, "shard": None})
    key = chosen.device.removesuffix(":0"), chosen.mesh, preview
    with storages.lock:
        if key not in _made:
            # A platform that is missing must leave torch as it was.
            found = None if preview else resident.find(*key[:2])
            _register()
            _made[key] = made = resident.add(*key[:2], found)
            if isinstance(made, OutlinedDevice):
                made.held_bytes = functools.partial(storages.buffer_bytes, made)
        if chosen.mesh:
            checkpoints.install()
            latest_mesh[:] = [_made[key]]
        return _made[key].place
