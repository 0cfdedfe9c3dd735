"""Run a JAX function by itself, on tensors: in eager mode, and under other backends."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from dynaxla import hlo, targets
from dynaxla.compat import xla
from dynaxla.devices import forks
from dynaxla.errors import DynaxlaError
from dynaxla.interop.functions import Function
from dynaxla.interop.tracing import ArrayType, Trace
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.runtime import transfer
from dynaxla.settings import Settings

_executables: weakref.WeakKeyDictionary[Trace, dict[Any, Any]] = weakref.WeakKeyDictionary()


def device_of(operands: Sequence[torch.Tensor]) -> str:
    devices = {str(x.device) for x in operands if x.ndim or x.device.type != targets.HOST}
    if len(devices) > 1:
        raise RuntimeError(f"a JAX function was given tensors on {' and '.join(sorted(devices))}")
    return devices.pop() if devices else targets.HOST


def _compile(trace: Trace, types: Sequence[ArrayType], target: targets.Target, device: Any) -> Any:
    with hlo.Builder(target.name).active() as builder:
        main = builder.main
        main.results = trace.emit([main.add_argument(t.shape, HLO_TYPES[t.dtype]) for t in types])
        text = hlo.Module("from_jax", main).text
    return xla.compile_module(device, text, target.flags(Settings()) | target.foreign_flags)


def _to_buffer(tensor: torch.Tensor, device: str, link: transfer.Link) -> xla.Buffer:
    shape = tuple(tensor.shape)
    spec = transfer.BufferSpec(tensor.dtype, device, shape, shape, tuple(range(len(shape))))
    return transfer.to_xla(spec, link)(tensor.detach().to(device))


def run(function: Function, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if forks.xla_is_lost:
        raise DynaxlaError(
            f"the JAX function {function.label} cannot run in a process that was forked after XLA "
            "had started; start processes with the 'spawn' method"
        )
    types, device = tuple(map(ArrayType.of, operands)), device_of(operands)
    trace, target = function.trace(types), targets.NATIVE[torch.device(device).type]
    link = transfer.Link(target, target.xla_device(device, torch.get_num_threads()))
    compiled = _executables.setdefault(trace, {})
    if link.xla_device not in compiled:
        compiled[link.xla_device] = _compile(trace, types, target, link.xla_device)
    buffers = [_to_buffer(operand, device, link) for operand in operands]
    target.before_execution(device)
    return [transfer.to_tensor(result) for result in compiled[link.xla_device].execute(buffers)]
