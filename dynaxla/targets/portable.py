"""Plain StableHLO, as bundles hold it: no target's own rules, and no custom calls."""

from typing import Any

from dynaxla.ir.plan import Node
from dynaxla.settings import Settings
from dynaxla.targets.base import Target
from dynaxla.targets.cpu import denormals
from dynaxla.targets.cpu.target import CPU


class Portable(CPU):
    """Where dynaxla itself runs such a program, it does so on the CPU."""

    name = rules = "portable"
    hlo_passes = (*Target.hlo_passes, denormals.hide_constants, denormals.scale_functions)

    def flags(self, settings: Settings) -> dict[str, Any]:
        # A portable program neither splits its long reductions nor puts barriers around its dots.
        return super().flags(settings) | self.foreign_flags

    def skips_padding(self, node: Node, settings: Settings) -> bool:
        return False

    def precisions(self) -> tuple[str, str]:
        return "ieee", "ieee"
