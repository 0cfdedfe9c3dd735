"""Tell XLA's SPMD partitioner how a module's arguments are split. It works out the rest."""

import dataclasses
import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.compat.pjrt import Axes, Sharding
from dynaxla.hlo.graph import Block
from dynaxla.ir import sizes
from dynaxla.ir.plan import Segment, Sizing, TensorType
from dynaxla.lowering.segment import padded_sizes
from dynaxla.settings import Settings

# A check's flags keep two axes, batch and sequence, since inputs are split along those.
_AXES_OF_A_FLAG = 2


@dataclasses.dataclass(frozen=True)
class ShardedSettings(Settings):
    shardings: tuple[Sharding, ...] = ()
    """One for each input of the segment."""


def shardings_of(segment: Segment, settings: Settings) -> Sequence[Sharding]:
    is_sharded = isinstance(settings, ShardedSettings)
    return settings.shardings if is_sharded else [()] * len(segment.inputs)  # type: ignore[attr-defined]


def part_count(names: Sequence[str], mesh: Axes) -> int:
    return math.prod(dict(mesh)[name] for name in names)


def divisible(segment: Segment, sizing: Sizing, settings: Settings, mesh: Axes) -> Sizing:
    """Pad each changing size that is split, so that its parts are equal."""
    multiples: dict[str, int] = {}
    for var, sharding in zip(segment.inputs, shardings_of(segment, settings), strict=True):
        for axis, names in enumerate(sharding):
            # Of a product, such as batch times length, one factor is enough.
            for symbol in sorted(sizes.symbols_of(var.tensor.shape[axis]) - {*segment.exact})[:1]:
                multiples[symbol] = math.lcm(multiples.get(symbol, 1), part_count(names, mesh))
    exact = {name: size for name, size in sizing.exact if not size % multiples.get(name, 1)}
    capacities = [
        (name, size + -size % multiples.get(name, 1))
        for name, size in (*sizing.capacities, *sizing.exact)
        if name not in exact
    ]
    return Sizing(tuple(exact.items()), tuple(sorted(capacities)))


def of_buffers(segment: Segment, sizing: Sizing, settings: Settings, mesh: Axes) -> list[Sharding]:
    """For each input, by its axes in memory order. An axis that does not divide stays whole."""
    padded, found = padded_sizes(segment.symbols, sizing), []
    for var, sharding in zip(segment.inputs, shardings_of(segment, settings), strict=True):
        split = {
            axis: names
            for axis, names in enumerate(sharding)
            if not hlo.capacity(sizes.substitute(var.tensor.shape[axis], padded))
            % part_count(names, mesh)
        }
        order = var.type.order if isinstance(var.type, TensorType) else ()
        found.append(tuple(split.get(axis, ()) for axis in order))
    return found


def leave_flags_apart(main: Block) -> None:
    """Return each check's flags unreduced: reducing them to a scalar would take an all-reduce."""
    builder = hlo.builder()
    if builder.checks and len(builder.conditions) == len(builder.checks):
        flags = [
            hlo.where(hlo.reduce_min(holds, range(_AXES_OF_A_FLAG, holds.ndim)), 0, number)
            for position, holds in enumerate(builder.conditions, 1)
            for number in [hlo.constant(position, hlo.i32)]
        ]
        main.results = [*main.results[:-1], *(hlo.mask(x, range(x.ndim), 0) for x in flags)]
