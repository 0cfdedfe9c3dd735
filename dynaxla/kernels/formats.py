"""How weights are stored, and how a vector of them becomes float32 in registers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llvmlite import ir

from dynaxla.kernels.code import Code, Pointer, Value, f16, f32, i8, i16, i32, like


@dataclass(frozen=True)
class Format:
    """One number after another. A scale for each output is applied to the product instead."""

    name: str
    size: int
    """In bytes."""
    element: ir.Type = field(compare=False)
    widen: Callable[[Code, Value], Value] = field(compare=False)
    narrow: Callable[[Code, Value], Value] = field(compare=False)

    def read(self, at: Pointer, lanes: int) -> Value:
        return self.widen(at.code, at.to(self.element).load(lanes))


def _from_bfloat16(code: Code, x: Value) -> Value:
    return code.bitcast(code.shl(code.zext(x, like(x, i32)), like(x, i32)(16)), like(x, f32))


def _to_bfloat16(code: Code, x: Value) -> Value:
    """To the nearest, or the even one. The CPU's own instruction would flush denormals."""
    words = like(x, i32)
    bits = code.bitcast(x, words)
    half = code.add(code.and_(code.lshr(bits, words(16)), words(1)), words(0x7FFF))
    bits = code.select(code.fcmp_unordered("!=", x, x), words(0x7FC00000), code.add(bits, half))
    return code.trunc(code.lshr(bits, words(16)), like(x, i16))


def _cast(instruction: Callable[..., Value], element: ir.Type) -> Callable[[Code, Value], Value]:
    return lambda code, x: instruction(code, x, like(x, element))


FORMATS = {
    entry.name: entry
    for entry in (
        Format("f32", 4, f32, lambda code, x: x, lambda code, x: x),
        Format("bf16", 2, i16, _from_bfloat16, _to_bfloat16),
        Format("f16", 2, f16, _cast(Code.fpext, f32), _cast(Code.fptrunc, f16)),
        Format("i8", 1, i8, _cast(Code.sitofp, f32), _cast(Code.fptosi, i8)),
    )
}

WIDENED_INT8 = Format("i16", 2, i16, _cast(Code.sitofp, f32), _cast(Code.fptosi, i16))
"""For a CPU without a dot instruction for int8, which can still multiply pairs of int16."""


@dataclass(frozen=True)
class GroupedInt4:
    """What `_weight_int4pack_mm_for_cpu` reads: [blocks, inputs, width / 2] bytes.

    A nibble `q` stands for ``(q - 8) * scale + offset``. Those two are shared by a group of inputs,
    and stored apart as [groups, outputs, 2].
    """

    width: int
    """The outputs in a block."""
    neighbours: bool
    """A byte holds outputs 2i and 2i + 1 of its block, or else i and i + width / 2."""
    scales: Format

    SMALLEST_GROUP = 32

    @property
    def name(self) -> str:
        return f"i4x{self.width}{'n' * self.neighbours}_{self.scales.name}"

    def output_of(self, nibble: int) -> int:
        """Nibbles are counted through a row's bytes, the low one first."""
        return nibble if self.neighbours else nibble // 2 + nibble % 2 * self.width // 2

    def read_scales(self, at: Pointer, lanes: int) -> list[tuple[Value, Value]]:
        """For each vector of a block's outputs: the scale, and what a nibble of zero stands for."""
        code, pairs = at.code, []
        for start in range(0, self.width, lanes):
            both = self.scales.read(at + 2 * start, 2 * lanes)
            scale, offset = (code.shuffle(both, both, range(i, 2 * lanes, 2)) for i in (0, 1))
            pairs.append((scale, code.multiply_add(scale, scale.type(-8.0), offset)))
        return pairs

    def read(self, at: Pointer, scales: list[tuple[Value, Value]], lanes: int) -> list[Value]:
        """A block's weights for one input, in the order of the outputs."""
        code, words, lows, highs = at.code, ir.VectorType(i32, lanes), [], []
        for start in range(0, self.width // 2, lanes):
            both = code.zext((at + start).load(lanes), words)
            lows.append(code.and_(both, words(15)))
            highs.append(code.lshr(both, words(4)))
        nibbles = lows + highs
        if self.neighbours:
            zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
            nibbles = [
                code.shuffle(low, high, half)
                for low, high in zip(lows, highs, strict=True)
                for half in (zipped[:lanes], zipped[lanes:])
            ]
        return [
            code.multiply_add(code.sitofp(q, like(q, f32)), scale, lowest)
            for q, (scale, lowest) in zip(nibbles, scales, strict=True)
        ]
