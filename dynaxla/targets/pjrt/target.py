"""Code for devices with memory of their own, alone or as a mesh."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from dynaxla import hlo
from dynaxla.compat import pjrt
from dynaxla.ir.plan import Node, Segment, Sizing, SymbolInfo
from dynaxla.settings import Settings
from dynaxla.targets.base import Memory, Target, Unguarded
from dynaxla.targets.pjrt import constraints, extremes, halos, sharding, unflatten


def mesh_passes(mesh: pjrt.Axes) -> list[Callable[[hlo.Block], None]]:
    return [
        unflatten.keep_leading_axes,
        extremes.compare_as_integers,
        halos.isolate_paddings,
        functools.partial(constraints.constrain_splits, mesh),
    ]


class Remote(Target):
    """`compiler` says how code is made for the platform; this adds the mesh."""

    def __init__(
        self, name: str, device: str, mesh: pjrt.Axes, compiler: Target, is_resident: bool
    ) -> None:
        self.name, self.is_resident = name, is_resident
        self.platform, _, index = device.partition(":")
        self.mesh = mesh
        self.compiler = compiler
        self.rules = compiler.rules
        self.cost_model = compiler.cost_model
        # Every process of a resident mesh must learn of a failed check.
        first = [sharding.leave_flags_apart] * (not is_resident) + mesh_passes(mesh)
        self.hlo_passes = (*(first if mesh else ()), *compiler.hlo_passes)
        self.foreign_flags = compiler.foreign_flags  # type: ignore[misc]
        self.first = int(index or 0)

    def flags(self, settings: Settings) -> dict[str, Any]:
        return self.compiler.flags(settings)

    def flags_for_arguments(self, count: int) -> dict[str, Any]:
        return self.compiler.flags_for_arguments(count)

    def flags_for(self, module: hlo.Module, flags: dict[str, Any]) -> dict[str, Any]:
        return self.compiler.flags_for(module, flags)

    def precisions(self) -> tuple[str, str]:
        return self.compiler.precisions()

    def settings(self, traced: Settings, unguarded: Unguarded) -> Settings:
        settings = dataclasses.replace(self.compiler.settings(traced, unguarded), kernels=False)
        # The partitioner cannot split a custom call, such as cuDNN's.
        return dataclasses.replace(settings, fused_attention=False) if self.mesh else settings

    def try_lowering(
        self, node: Node, symbols: Mapping[str, SymbolInfo], settings: Settings
    ) -> frozenset[str]:
        plain = dataclasses.replace(settings, kernels=False)
        return self.compiler.try_lowering(node, symbols, plain)

    def require_types(self, node: Node) -> None:
        self.compiler.require_types(node)

    def fit(self, segment: Segment, sizing: Sizing, settings: Settings) -> Sizing:
        return sharding.divisible(segment, sizing, settings, self.mesh) if self.mesh else sizing

    def lower(self, segment: Segment, sizing: Sizing, settings: Settings) -> hlo.Module:
        module = super().lower(segment, sizing, settings)
        if not self.mesh:
            return module
        shardings = sharding.of_buffers(segment, sizing, settings, self.mesh)
        results = sharding.of_results(segment, sizing, settings, self.mesh)
        results |= {result: shardings[argument] for argument, result in module.aliases.items()}
        return dataclasses.replace(
            module, mesh=self.mesh, shardings=shardings, result_shardings=results
        )

    def memory_without_hardware(
        self, text: str, settings: Settings, mesh: pjrt.Axes = ()
    ) -> Memory:
        return self.compiler.memory_without_hardware(text, settings, self.mesh)
