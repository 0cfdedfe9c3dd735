"""The one torch op that stands for every call of a JAX function."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from dynaxla import hlo
from dynaxla.interop import eager, functions, result_shapes
from dynaxla.interop.functions import Batched, Function, Gradient
from dynaxla.interop.tracing import ArrayType, Types
from dynaxla.lowering import table
from dynaxla.lowering.promotion import TORCH_TYPES

Tensors = Sequence[torch.Tensor]

_library = torch.library.Library("dynaxla", "FRAGMENT")
_library.define("from_jax(Tensor[] operands, str function) -> Tensor[]")
op = torch.ops.dynaxla.from_jax.default

_in_graphs: set[Function] = set()
"""Kept alive, because a graph holds only a function's name and may be lowered at any time."""
latest = threading.local()
"""Its `prediction` describes the results of this thread's last call with fake tensors."""


def _run(operands: Tensors, function: str) -> list[torch.Tensor]:
    return eager.run(functions.named(function), operands)


def _fake(operands: Tensors, function: str) -> list[torch.Tensor]:
    _in_graphs.add(found := functions.named(function))
    if isinstance(found, Gradient):
        # Not traced yet: a function without a gradient is fine until one is asked for.
        results: Types = tuple(ArrayType.of(operands[position]) for position in found.wanted)
    else:
        latest.prediction = prediction = result_shapes.predict(found, operands)
        results = prediction.at(prediction.symbols)
    device = eager.device_of(operands)
    return [torch.empty(result.shape, dtype=result.dtype, device=device) for result in results]


def _save(ctx: Any, inputs: tuple[Tensors, str], output: Tensors) -> None:
    operands, function = inputs
    ctx.function = functions.named(function)
    ctx.wanted = tuple(position for position, x in enumerate(operands) if x.requires_grad)
    ctx.inexact = [i for i, x in enumerate(output) if x.is_floating_point() or x.is_complex()]
    ctx.save_for_backward(*operands)
    # An unused result must add nothing, not even the NaN of zero times its infinite slope.
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    operands = ctx.saved_tensors
    used = tuple(position for position in ctx.inexact if grads[position] is not None)
    found: dict[int, torch.Tensor] = {}
    if used and ctx.wanted:
        gradient = ctx.function.derived(Gradient, ctx.wanted, used)
        results = call(gradient.name, *operands, *(grads[position] for position in used))
        found = dict(zip(ctx.wanted, results, strict=True))
    return [found.get(position) for position in range(len(operands))]


def _batched(operands: Tensors, axes: Sequence[Any], function: str) -> tuple[Tensors, str]:
    batched = functions.named(function).derived(Batched, tuple(axis is not None for axis in axes))
    pairs = zip(operands, axes, strict=True)
    return [x if axis is None else x.movedim(axis, 0) for x, axis in pairs], batched.name


def _vmap(info: Any, axes: Any, operands: Tensors, function: str) -> tuple[Any, int]:
    return op(*_batched(operands, axes[0], function)), 0


class _Call(torch.autograd.Function):
    """For eager mode. Unlike the op, it works in `torch.func.grad` and refuses forward mode."""

    @staticmethod
    def forward(function: str, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(op(operands, function))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        _save(ctx, (inputs[1:], inputs[0]), output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, grads)

    @staticmethod
    def vmap(info: Any, axes: Any, function: str, *operands: torch.Tensor) -> tuple[Any, Any]:
        moved, batched = _batched(operands, axes[1:], function)
        return call(batched, *moved), 0


call = _Call.apply


def type_of(value: hlo.Value) -> ArrayType:
    """With exact sizes: a foreign function never sees padding."""
    return ArrayType(tuple(map(int, value.shape)), TORCH_TYPES[value.dtype], value.weak)


def traced_types(op: table.Op) -> Types:
    results = filter(None, op.results)
    return tuple(ArrayType(tuple(map(int, r.shape)), TORCH_TYPES[r.dtype]) for r in results)


def listed(types: Types) -> str:
    return ", ".join(map(str, types)) or "nothing"


@table.rule(op, fingerprint="from_jax")
def _lower(op: table.Op, operands: Sequence[hlo.Value], function: str) -> list[hlo.Value]:
    found = functions.named(function)
    trace = found.trace(tuple(map(type_of, operands)))
    if trace.results != (traced := traced_types(op)):
        raise ValueError(
            f"at these sizes {found.label} returns {listed(trace.results)}, but other sizes "
            f"suggested {listed(traced)}; trace it with static sizes"
        )
    return trace.emit(operands)


_library.impl("from_jax", _run, "CompositeExplicitAutograd")
torch.library.register_fake(op, _fake, lib=_library)
torch.library.register_vmap(op, _vmap, lib=_library)
torch.library.register_autograd(
    op, lambda ctx, grads: (_gradients(ctx, grads), None), setup_context=_save, lib=_library
)
