"""StableHLO's element types."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float", "complex"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_float8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def real(self) -> "DType":
        return {c64: f32, c128: f64}.get(self, self)

    @property
    def widened(self) -> "DType":
        """The type in which to compute: float32 for the narrow floats, otherwise itself."""
        return f32 if self.is_float and self.bits < 32 else self

    @property
    def lowest(self) -> float:
        if self.kind == "signed":
            return -(2 ** (self.bits - 1))
        return -math.inf if self.is_float else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return math.inf
        return 2 ** (self.bits - (self.kind == "signed")) - 1


pred = DType("i1", "bool", 1)
i8 = DType("i8", "signed", 8)
i16 = DType("i16", "signed", 16)
i32 = DType("i32", "signed", 32)
i64 = DType("i64", "signed", 64)
u8 = DType("ui8", "unsigned", 8)
u16 = DType("ui16", "unsigned", 16)
u32 = DType("ui32", "unsigned", 32)
u64 = DType("ui64", "unsigned", 64)
f8e4m3fn = DType("f8E4M3FN", "float", 8)
f8e4m3fnuz = DType("f8E4M3FNUZ", "float", 8)
f8e5m2 = DType("f8E5M2", "float", 8)
f8e5m2fnuz = DType("f8E5M2FNUZ", "float", 8)
f8e8m0fnu = DType("f8E8M0FNU", "float", 8)
bf16 = DType("bf16", "float", 16)
f16 = DType("f16", "float", 16)
f32 = DType("f32", "float", 32)
f64 = DType("f64", "float", 64)
c64 = DType("complex<f32>", "complex", 64)
c128 = DType("complex<f64>", "complex", 128)
