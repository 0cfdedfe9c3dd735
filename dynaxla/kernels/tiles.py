"""The instruction sets that have kernels, and how a product's tile fills their registers."""

import functools
from dataclasses import dataclass, field

from llvmlite import binding as llvm
from llvmlite import ir

from dynaxla.kernels.code import Code, Value, i8, i32, like


@dataclass(frozen=True)
class DotInstruction:
    """Adds to each 32-bit lane of a total the products of the narrow numbers in that lane."""

    feature: str
    intrinsic: str
    is_left_unsigned: bool = False
    takes_bytes: bool = False
    """Otherwise LLVM wants each operand as 32-bit lanes."""

    def __call__(self, code: Code, total: Value, x: Value, weights: Value) -> Value:
        if self.is_left_unsigned:
            x = code.xor(x, like(x, i8)(-128))
        return self.on_words(code, total, x, weights)

    def on_words(self, code: Code, total: Value, x: Value, weights: Value) -> Value:
        """Of the operands' bits as they are, whatever their types."""
        kind = ir.VectorType(i8, 4 * total.type.count) if self.takes_bytes else like(total, i32)
        x, weights = (code.bitcast(v, kind) for v in (x, weights))
        return code.external(self.intrinsic, total.type, total, x, weights)


@dataclass(frozen=True)
class Tile:
    name: str
    architecture: str
    features: tuple[str, ...]
    """In LLVM's words. A CPU must have them all."""
    lanes: int
    """Of float32, in a vector register."""
    rows: int
    columns: int
    """A tile keeps rows * columns totals in registers, and needs rows + 1 more."""
    dots: dict[str, DotInstruction] = field(default_factory=dict, compare=False)
    """By the format of both operands. Only some CPUs of the instruction set have each."""


_AVX2 = ("avx2", "fma", "f16c")

TILES = (
    Tile(
        "avx512",
        "x86_64",
        (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
        lanes=16,
        rows=4,
        columns=6,
        dots={
            "bf16": DotInstruction("avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512"),
            "i8": DotInstruction("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", True),
        },
    ),
    Tile(
        "avx2",
        "x86_64",
        _AVX2,
        lanes=8,
        rows=3,
        columns=4,
        dots={"i8": DotInstruction("avxvnni", "llvm.x86.avx512.vpdpbusd.256", True)},
    ),
    Tile(
        "neon",
        "aarch64",
        ("neon",),
        lanes=4,
        rows=4,
        columns=6,
        dots={
            "i8": DotInstruction("dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", takes_bytes=True)
        },
    ),
)
"""The best comes first."""


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, is_on in llvm.get_host_cpu_features().items() if is_on)
    except RuntimeError:
        return frozenset()


def runnable() -> list[Tile]:
    return [tile for tile in TILES if host_features().issuperset(tile.features)]


def has_dot(tile: Tile, format_name: str) -> bool:
    """Whether this CPU has the tile's instruction for two operands of that format."""
    return format_name in tile.dots and tile.dots[format_name].feature in host_features()
