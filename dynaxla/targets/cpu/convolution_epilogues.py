"""Move the elementwise ops after a convolution into its kernel, which saves a pass over memory."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from dynaxla import hlo
from dynaxla.hlo import Value, static
from dynaxla.hlo.graph import Block, Instruction, live_ops
from dynaxla.hlo.rewriting import behind, live_blocks, rebuild
from dynaxla.kernels import library
from dynaxla.kernels.convolution import epilogue
from dynaxla.kernels.convolution.forward import Forward
from dynaxla.lowering.promotion import literal

_BOUNDS = ("maximum", "minimum")


def _is_fence(op: Instruction) -> bool:
    """It changes no value, and only stops XLA's algebra, which a kernel does too."""
    bits = op.attributes.get("exponent_bits"), op.attributes.get("mantissa_bits")
    return op.name == "reduce_precision" and bits == (8, 23)


def _is_per_channel(x: Value) -> bool:
    channels = x.ndim - 1
    if x.op.name == "transpose":
        x, channels = x.op.operands[0], x.op.attributes["permutation"][-1]
    if x.op.name != "broadcast_in_dim":
        return False
    pairs = zip(x.op.attributes["broadcast_dimensions"], x.op.operands[0].extent, strict=True)
    return all(axis == channels or length == 1 for axis, length in pairs)


def _is_whole(x: Value) -> bool:
    return behind(x, ("transpose", "reshape")).op.name != "broadcast_in_dim"


def _number(x: Value) -> float:
    """NaN unless all of `x` is one known number."""
    known = literal(behind(x, ("broadcast_in_dim",)))
    return math.nan if known is None else known


@dataclass
class _Chain:
    """A kernel's call, and the ops after it that its epilogue can do."""

    call: Instruction
    last: Instruction
    steps: dict[int, Value] = field(default_factory=dict)
    bounds: dict[str, float] = field(default_factory=dict)

    def take(self, op: Instruction) -> bool:
        """`op` is the only reader of the last one, and reads it once."""
        if _is_fence(op):
            return True
        if len(op.operands) != 2 or (op.name == "subtract" and op.operands[0].op is not self.last):
            return False
        other = next(x for x in op.operands if x.op is not self.last)
        other = other.op.operands[0] if _is_fence(other.op) else other
        if op.name in _BOUNDS:
            if op.name in self.bounds or "minimum" in self.bounds or math.isnan(_number(other)):
                return False
            self.bounds[op.name] = _number(other)
            return True
        for position in range(max(self.steps, default=-1) + 1, len(epilogue.STEPS)):
            name, is_per_channel = epilogue.STEPS[position]
            suits = _is_per_channel if is_per_channel else _is_whole
            if name == op.name and suits(other) and not self.bounds:
                self.steps[position] = other
                return True
        return False

    def fused(self) -> Value:
        low, high = self.bounds.get("maximum", -math.inf), self.bounds.get("minimum", math.inf)
        recipe = hlo.constant(epilogue.recipe(list(self.steps), low, high), hlo.f32)
        others = [recipe] * len(epilogue.STEPS)
        for position, x in self.steps.items():
            if epilogue.STEPS[position].is_per_channel:
                source = behind(x, ("transpose",)).op.operands[0]
                x = hlo.broadcast_to(static.reshape(source, [source.volume]), x.extent[-1:])
            others[position] = x
        operands = [*self.call.operands[: -epilogue.BUFFER_COUNT], recipe, *others]
        [name], result = self.call.kernels, (self.call.results[0].extent, hlo.f32)
        return hlo.custom_call(name, operands, [result])[0]


def _readers(main: Block) -> Mapping[Instruction, list[Instruction | None]]:
    """One entry for each use. None stands for a block that returns the value."""
    readers: dict[Instruction, list[Instruction | None]] = defaultdict(list)
    live = live_ops(main)
    for op in live:
        for x in op.operands:
            readers[x.op].append(op)
    for block in (main, *(body for op in live for body in op.bodies)):
        for x in block.results:
            readers[x.op].append(None)
    return readers


def _is_convolution(op: Instruction) -> bool:
    return op.name == "custom_call" and any(
        isinstance(library.kernel_of(name), Forward) for name in op.kernels
    )


def fuse(main: Block) -> None:
    for block, ops in live_blocks(main):
        if not (calls := list(filter(_is_convolution, ops))):
            continue
        readers, free, chains = _readers(main), set(ops), {}
        # Of two convolutions that are added, the later takes the other as its residual.
        for call in reversed(calls):
            chain = _Chain(call, call)
            while len(own := readers[chain.last]) == 1 and own[0] in free and chain.take(own[0]):
                chain.last = own[0]
                free.remove(chain.last)
            if chain.last is not call:
                chains[chain.last], chain.last.location = chain, call.location
        rebuild(block, chains, lambda op, chains=chains: chains[op].fused())  # type: ignore[misc]
