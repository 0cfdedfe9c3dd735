"""Plain StableHLO, as bundles hold it: no target's own rules, and no target's own passes."""

from typing import Any

from dynaxla.settings import Settings
from dynaxla.targets.base import Target
from dynaxla.targets.cpu.target import CPU


class Portable(CPU):
    """Where dynaxla itself runs such a program, it does so on the CPU."""

    name = rules = "portable"
    hlo_passes = Target.hlo_passes

    def flags(self, settings: Settings) -> dict[str, Any]:
        # A portable program does not split its long reductions, so XLA has to.
        disabled = "cse_barrier_expander,small-while-loop-hoisting"
        return super().flags(settings) | {"xla_disable_hlo_passes": disabled}

    def precisions(self) -> tuple[str, str]:
        return "ieee", "ieee"
