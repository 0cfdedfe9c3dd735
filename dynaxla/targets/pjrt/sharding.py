"""Tell XLA's SPMD partitioner how a module's arguments are split. It works out the rest."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from dynaxla import hlo
from dynaxla.compat.pjrt import Axes, Sharding
from dynaxla.hlo.graph import Block
from dynaxla.ir import sizes
from dynaxla.ir.plan import Segment, Sizing, TensorType, Var
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.segment import padded_sizes
from dynaxla.settings import Settings

# A check's flags keep two axes, batch and sequence, since inputs are split along those.
_AXES_OF_A_FLAG = 2


@dataclasses.dataclass(frozen=True)
class ShardedSettings(Settings):
    shardings: tuple[Sharding, ...] = ()
    """One for each input of the segment."""
    result_shardings: tuple[tuple[int, Sharding], ...] = ()
    """For some of its outputs, by position."""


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


def _of_buffer(var: Var, sharding: Sharding, padded: Mapping[str, Dim], mesh: Axes) -> Sharding:
    """By its axes in memory order. An axis that does not divide stays whole."""
    split = {
        axis: names
        for axis, names in enumerate(sharding)
        if not hlo.capacity(sizes.substitute(var.tensor.shape[axis], padded))
        % part_count(names, mesh)
    }
    order = var.type.order if isinstance(var.type, TensorType) else ()
    return tuple(split.get(axis, ()) for axis in order)


def of_buffers(segment: Segment, sizing: Sizing, settings: Settings, mesh: Axes) -> list[Sharding]:
    padded = padded_sizes(segment.symbols, sizing)
    pairs = zip(segment.inputs, shardings_of(segment, settings), strict=True)
    return [_of_buffer(var, sharding, padded, mesh) for var, sharding in pairs]


def of_results(
    segment: Segment, sizing: Sizing, settings: Settings, mesh: Axes
) -> dict[int, Sharding]:
    padded = padded_sizes(segment.symbols, sizing)
    stated = settings.result_shardings if isinstance(settings, ShardedSettings) else ()
    return {at: _of_buffer(segment.outputs[at], split, padded, mesh) for at, split in stated}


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
