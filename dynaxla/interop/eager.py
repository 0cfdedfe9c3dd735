"""Run a JAX function by itself, on tensors: in eager mode, and under other backends."""

import functools
import weakref
from collections.abc import Sequence

import torch

from dynaxla import devices, events, hlo, targets
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.once import BuiltOnce
from dynaxla.devices import Device, forks, transfer
from dynaxla.devices.transfer import BufferSpec
from dynaxla.errors import DynaxlaError
from dynaxla.interop.functions import Function
from dynaxla.interop.tracing import ArrayType, Trace
from dynaxla.kernels.float_mode import is_flushing
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.settings import Settings

_executables: weakref.WeakKeyDictionary[Trace, BuiltOnce[Device]] = weakref.WeakKeyDictionary()


def device_of(operands: Sequence[torch.Tensor]) -> str:
    homes = {str(x.device) for x in operands if x.ndim or x.device.type != targets.HOST}
    if len(homes) > 1:
        raise RuntimeError(f"a JAX function was given tensors on {' and '.join(sorted(homes))}")
    return homes.pop() if homes else targets.HOST


def _compile(trace: Trace, types: Sequence[ArrayType], device: Device) -> Executable:
    target = targets.NATIVE[torch.device(device.home).type]
    with hlo.Builder(target.name).active() as builder:
        main = builder.main
        main.results = trace.emit([main.add_argument(t.shape, HLO_TYPES[t.dtype]) for t in types])
        module = hlo.Module("from_jax", main)
    flags = target.flags(Settings()) | target.foreign_flags
    return Executable(module.name, device, device.compile(module, flags))


def run(function: Function, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if forks.xla_is_lost:
        raise DynaxlaError(
            f"the JAX function {function.label} cannot run in a process that was forked after XLA "
            "had started; start processes with the 'spawn' method"
        )
    types, home = tuple(map(ArrayType.of, operands)), device_of(operands)
    if home in targets.RESIDENT:
        events.count_op("fallback_ops", function.label)
        return [y.to(home) for y in run(function, [x.to(targets.HOST) for x in operands])]
    trace = function.trace(types)
    device = devices.native(home, torch.get_num_threads(), is_flushing())
    buffers = [transfer.to_xla(BufferSpec.dense(x), device)(x.detach().to(home)) for x in operands]
    build = functools.partial(_compile, trace, types, device)
    outputs = [device.get] * len(trace.results)
    return _executables.setdefault(trace, BuiltOnce()).run(device, build, buffers, outputs)
