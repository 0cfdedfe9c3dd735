"""A finished module: its program, and what a compiler and a runner must know about it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynaxla.hlo import printer
from dynaxla.hlo.attributes import Sharding
from dynaxla.hlo.graph import Block, Check, Instruction, Value, live_ops


def _sharding(leading: tuple[tuple[str, ...], ...], x: Value) -> Sharding:
    return Sharding((*leading, *[()] * (x.ndim - len(leading))))


@dataclass(frozen=True, eq=False)
class Module:
    """Ask its fields and its `ops` what it holds. Its `text` is for XLA, and for people."""

    name: str
    main: Block
    checks: tuple[Check, ...] = ()
    mesh: tuple[tuple[str, int], ...] = ()
    """The names and sizes of the axes of the device mesh that it is partitioned over."""
    shardings: Sequence[tuple[tuple[str, ...], ...]] = ()
    """How each leading argument is split over the mesh. The others are replicated."""
    aliases: Mapping[int, int] = field(default_factory=dict)
    """For each donated argument, the result that takes over its buffer. Both are positions."""
    result_shardings: Mapping[int, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    """By position. XLA chooses for the others."""

    def __post_init__(self) -> None:
        if len(set(self.aliases.values())) < len(self.aliases):
            raise ValueError(f"two arguments are donated to one result: {self.aliases}")
        for argument, result in self.aliases.items():
            old, new = self.main.arguments[argument], self.main.results[result]
            if (old.extent, old.dtype) != (new.extent, new.dtype):
                raise ValueError(f"argument {argument}, {old}, cannot hold result {result}, {new}")

    @functools.cached_property
    def ops(self) -> list[Instruction]:
        """The live ones, of all its regions and functions."""
        return list(live_ops(self.main))

    @property
    def kernels(self) -> list[str]:
        """The targets of its custom calls, which must be registered before it is loaded."""
        return sorted({name for op in self.ops for name in op.kernels})

    @property
    def text(self) -> str:
        return self.text_calling_first(())

    def text_calling_first(self, targets: Sequence[str]) -> str:
        """With calls that have only a side effect. XLA runs them before any op, in the caller."""
        head, rest = self._printed
        return "".join([head, *map(printer.effect_text, targets), rest])

    @functools.cached_property
    def _printed(self) -> tuple[str, str]:
        arguments = list(map(self._argument_attributes, range(len(self.main.arguments))))
        devices = np.int32(math.prod(size for _, size in self.mesh))
        attributes = {"mhlo.num_partitions": devices} if self.mesh else {}
        stated = self.result_shardings if self.mesh else {}
        results = [
            {"sdy.sharding": _sharding(stated[position], x)} if position in stated else {}
            for position, x in enumerate(self.main.results)
        ]
        return printer.module_text(self.name, attributes, self.mesh, self.main, arguments, results)

    def _argument_attributes(self, position: int) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        if self.mesh:
            stated = self.shardings[position] if position < len(self.shardings) else ()
            attributes["sdy.sharding"] = _sharding(stated, self.main.arguments[position])
        if position in self.aliases:
            attributes["tf.aliasing_output"] = np.int32(self.aliases[position])
        return attributes
