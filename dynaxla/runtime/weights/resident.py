"""Keep weights on a remote device from call to call, and upload one again when it has changed."""

import functools
from collections.abc import Collection, Sequence

import torch

from dynaxla import events
from dynaxla.compat import xla
from dynaxla.devices import Device, transfer
from dynaxla.ir.plan import Var
from dynaxla.runtime.operands import Operand, Slots
from dynaxla.runtime.weights import derived
from dynaxla.runtime.weights.sharing import Sharing


def _upload(operand: Operand, weight: torch.Tensor) -> xla.Buffer:
    buffer = operand.to_xla(weight)
    events.count("weight_uploads")
    return buffer


def feed(
    copies: derived.DerivedValues,
    device: Device,
    operands: Sequence[Operand],
    weights: Collection[Var],
    is_training: bool,
    slots: Slots,
    buffers: list[xla.Buffer],
) -> None:
    sharing = Sharing(slots, is_training)
    for operand in operands:
        position, var, spec, to_xla = operand
        tensor = slots[var.index]
        if var in weights:
            transfer.require_type(tensor, spec)
        # A backward graph gets a weight's transpose, so both have the same key.
        stored = tuple(spec.extent[axis] for axis in spec.order)
        key = device, spec.dtype, stored, spec.sharding, derived.layout_of(tensor, spec.order)
        if var in weights:
            upload = functools.partial(_upload, operand, tensor)
            buffers[position] = copies.get(key, [tensor], [var.name], sharing, upload)
        else:
            found = derived.find(key, tensor, sharing)
            buffers[position] = to_xla(tensor) if found is None else found
