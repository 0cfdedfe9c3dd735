"""What a target states about itself. The defaults are those of portable StableHLO."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from dynaxla import hlo
from dynaxla.compat.pjrt import Axes
from dynaxla.compat.tensors import fills_uninitialized
from dynaxla.errors import Unsupported, require
from dynaxla.ir.plan import Node, Plan, Segment, Sizing, SymbolInfo, TensorType
from dynaxla.ir.sizes import Shape
from dynaxla.kernels.float_mode import is_flushing
from dynaxla.lowering import segment as lowering
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.settings import Settings

Unguarded = tuple[bool, bool, str, str]


@dataclasses.dataclass(frozen=True)
class CostModel:
    """Rates per second, from which buckets are chosen. Only their ratios matter much."""

    flops: float
    weight_bytes: float
    activation_bytes: float


@dataclasses.dataclass(frozen=True)
class Memory:
    """What one executable needs on each of its devices, in bytes."""

    device: str
    capacity: int
    arguments: int
    """Weights included."""
    results: int
    temporaries: int

    @property
    def total(self) -> int:
        return self.arguments + self.results + self.temporaries


class Target:
    """How code for one platform is lowered and compiled. A `Device` runs it."""

    name: str
    """As a Plan has it."""
    rules: str
    """Its key in the rule table."""
    dtypes: ClassVar[frozenset[torch.dtype]] = frozenset(HLO_TYPES)
    cost_model: CostModel
    hlo_passes: Sequence[Callable[[hlo.Block], None]] = (
        hlo.round_products,
        hlo.detach_overlapping_updates,
    )
    foreign_flags: ClassVar[dict[str, Any]] = {}
    """For a module with code from elsewhere, which does not avoid XLA's traps as our rules do."""
    takes_flat_buffers: ClassVar[bool] = False
    """Whether its results become tensors without a copy, which passes/growing.py builds on."""
    needs_shape_corrections: ClassVar[bool] = False
    """Whether ATen's kernels here differ from tracing as frontend/shape_corrections.py lists."""
    is_resident = False
    """Whether its tensors are XLA's own buffers, as those of `dynaxla.device` are."""
    mesh: Axes = ()
    has_float_mode: ClassVar[bool] = False
    """Whether its code follows `torch.set_flush_denormal`."""

    def flags(self, settings: Settings) -> dict[str, Any]:
        # Otherwise XLA skips the rounding to bfloat16 between ops.
        return {"xla_allow_excess_precision": False}

    def flags_for_arguments(self, count: int) -> dict[str, Any]:
        """What a module with so many needs. Loading it from the cache needs them too."""
        return {}

    def flags_for(self, module: hlo.Module, flags: dict[str, Any]) -> dict[str, Any]:
        """`flags`, adapted to what this module holds."""
        return flags

    def precisions(self) -> tuple[str, str]:
        """What torch now allows float32 matmuls and convolutions on this kind of device."""
        return "ieee", "ieee"

    def unguarded(self) -> Unguarded:
        """The settings that Dynamo does not guard, which are read on every call."""
        return fills_uninitialized(), self.has_float_mode and is_flushing(), *self.precisions()

    def settings(self, traced: Settings, unguarded: Unguarded) -> Settings:
        fills, flushes, matmul, convolution = unguarded
        return dataclasses.replace(
            traced,
            fills_uninitialized=traced.deterministic and fills,
            flushes_denormals=flushes,
            matmul_precision=matmul.replace("none", "ieee"),
            convolution_precision=convolution.replace("none", "ieee"),
        )

    def try_lowering(
        self, node: Node, symbols: Mapping[str, SymbolInfo], settings: Settings
    ) -> frozenset[str]:
        """Return the symbols that `node` needs exact, or raise `Unsupported`."""
        self.require_types(node)
        return lowering.try_lowering(node, symbols, self.rules, settings)

    def require_types(self, node: Node) -> None:
        for var in (*node.reads(), *node.results):
            if isinstance(var.type, TensorType):
                require(var.type.dtype in self.dtypes, f"XLA is not given {var.type.dtype}")

    def fit(self, segment: Segment, sizing: Sizing, settings: Settings) -> Sizing:
        """The sizing to compile for, where the buckets suggest `sizing`."""
        return sizing

    def lower(self, segment: Segment, sizing: Sizing, settings: Settings) -> hlo.Module:
        return lowering.lower(segment, sizing, self.rules, settings, self.hlo_passes)

    def memory_without_hardware(self, text: str, settings: Settings, mesh: Axes = ()) -> Memory:
        """Compile for a typical device of this kind. Raises `Unsupported` if that cannot be."""
        raise Unsupported("XLA gives them without the hardware only for CUDA")

    def is_faster_in_aten(self, node: Node, plan: Plan) -> bool:
        """By far, although it has a rule, at the sizes that were traced."""
        return False

    def skips_padding(self, node: Node, settings: Settings) -> bool:
        """Whether, at large sizes, it takes no longer for being padded."""
        return False

    def panel_shape(self, rows: int, matrix: TensorType) -> tuple[int, int] | None:
        """If a frozen `matrix` that meets so many rows is best packed: `width` and `run`.

        It is then kept as ``[columns / width, length / run, width, run]``.
        """
        return None

    def kernel_order(self, shape: Shape) -> tuple[int, ...]:
        """The physical order in which a frozen ``[out, in, *window]`` kernel is best kept."""
        return (0, *range(2, len(shape)), 1)
