"""Choose the capacities that serve given sizes: coarse where padding is cheap, fine where dear.

Every choice follows from the sizes seen so far and from estimated costs, never from a clock, so
a second process that sees the same sizes asks the disk cache for the same executables.

A call that no executable can serve waits for a roomy one. A tight one is worth its compilation
only when padding has wasted as much time.
"""

import functools
import itertools
from collections.abc import Mapping

from dynaxla import targets
from dynaxla.ir import sizes
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.options import Options

# Padding that wastes less than this counts as free: a compilation takes 1,000 times as long.
_FREE_SECONDS = 50e-6
_FREE_SECONDS_PER_NODE = 4e-6
# Sizes that depend on data vary from call to call. Where a segment has several, no combination
# would repeat, so they get headroom, and a looser limit on wasted work.
_UNBACKED_HEADROOM = 1.25
_UNBACKED_SLOWDOWN = 3.0
# An executable is reused if it is at most this much slower than a new one would be.
_SLOWDOWN = 1.1
# While a bucket compiles, a larger one may serve the call only if it is about as fast as ATen.
_STAND_IN_SLOWDOWN = 2.0
_STAND_IN_SECONDS = 5e-3
_COMPILE_SECONDS = 0.1
_COMPILE_SECONDS_PER_NODE = 3e-3
# A roomy executable wastes at most this share of a compilation in one call.
_ROOMY_SHARE = 0.1
_ROOMY_SLOWDOWN = 2.0
# No step wider than a doubling pads with more memory than this.
_SPARE_BYTES = 512 << 20

Values = Mapping[str, int]


def _geometric_step(size: int, first: int, ratio: int) -> tuple[int, int]:
    """The lowest and highest size of the step that holds `size`."""
    low, high = 1, first
    while high < size:
        low, high = high + 1, high * ratio
    return low, high


def _part_of_doubling(size: int, parts: int) -> tuple[int, int]:
    """The step that holds `size`, when each doubling is cut into equal parts."""
    width = max(1, _geometric_step(size, 1, 2)[1] // (2 * parts))
    high = -(-size // width) * width
    return high - width + 1, high


class Ladder:
    """Chooses the buckets of one segment, from its estimated cost and the sizes seen so far."""

    def __init__(
        self, segment: Segment, options: Options, axes: Mapping[str, str] | None = None
    ) -> None:
        """`axes` gives the symbol of each axis that the options may name."""
        self.segment = segment
        self.axes = {} if axes is None else axes
        self.slowdown = _SLOWDOWN
        self.options = options
        self.rates = targets.named(segment.target).cost_model
        self.free = _FREE_SECONDS + _FREE_SECONDS_PER_NODE * len(segment.nodes)
        self.price = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_NODE * len(segment.nodes)
        """Of one more executable, in seconds."""
        self.highest: dict[str, int] = {}
        self.changing = {
            name for name in segment.sizing if segment.symbols[name].unbacked or options.varying
        }

    def seconds(self, values: Values, padded: Values | None = None) -> float:
        cost, rates, padded = self.segment.cost, self.rates, {**values, **(padded or {})}
        flops = sizes.amount(cost.flops, padded) + sizes.amount(cost.true_flops, values)
        weights = sizes.amount(cost.weight_bytes, padded) / rates.weight_bytes
        activations = sizes.amount(cost.activation_bytes, padded) / rates.activation_bytes
        return max(flops / rates.flops, weights) + activations

    def seconds_on(self, values: Values, sizing: Sizing) -> float:
        return self.seconds(values, dict(sizing.capacities))

    def observe(self, values: Values) -> None:
        for name, value in values.items():
            if self.highest.setdefault(name, value) != value:
                self.changing.add(name)
            self.highest[name] = max(self.highest[name], value)

    def choose(self, values: Values, compiled: list[Sizing], slowdown: float = 0.0) -> Sizing:
        """The tight sizing for `values`: one of `compiled`, if a new one would gain little."""
        self.observe(values)
        slowdown = slowdown or self.slowdown
        stated = {name: self._stated(name, value) for name, value in values.items()}
        best = self.cheapest(values, [each for each in compiled if _respects(each, stated)])
        if best and self._is_within(values, best, slowdown * self.seconds(values)):
            return best
        capacities = self._capacities(values) if self.options.shapes == "bucket" else {}
        exact = tuple((name, value) for name, value in values.items() if name not in capacities)
        ideal = Sizing(exact, tuple(capacities.items()))
        if not capacities or all(stated.values()):
            return best if best and capacities else ideal
        budget = _SLOWDOWN * self.seconds_on(values, ideal)
        if len(self._unbacked(capacities)) > 1:
            budget = max(budget, _UNBACKED_SLOWDOWN * self.seconds(values))
        return best if best and self._is_within(values, best, budget) else ideal

    def roomy(self, values: Values, tight: Sizing) -> Sizing:
        """Wider than `tight` where that is cheap, and with room for the highest sizes so far."""
        capacities, exact_seconds = dict(tight.capacities), self.seconds(values)
        waste = (_ROOMY_SLOWDOWN - 1) * exact_seconds + 20 * self.free
        budget = exact_seconds + min(waste, _ROOMY_SHARE * self.price)
        for name in [name for name in capacities if not self._stated(name, values[name])]:
            alike = [other for other in capacities if values[other] == values[name]]
            alike = [other for other in alike if not self._stated(other, values[other])]
            steps = itertools.product((self.highest[name], values[name]), (4, 2))
            for top in (_geometric_step(size, 16, ratio)[1] for size, ratio in steps):
                wider = capacities | {n: max(self._within(n, top), capacities[n]) for n in alike}
                if self.seconds(values, wider) <= budget and self._fits_memory(values, wider):
                    capacities = wider
                    break
        is_safe = self._without_dear_divisors(capacities, values) == capacities
        return Sizing(tight.exact, tuple(capacities.items())) if is_safe else tight

    def is_as_stated(self, values: Values, sizing: Sizing) -> bool:
        return _respects(sizing, {name: self._stated(name, n) for name, n in values.items()})

    def beats_aten(self, values: Values, sizing: Sizing) -> bool:
        budget = _STAND_IN_SLOWDOWN * self.seconds(values) + _STAND_IN_SECONDS
        return self._is_within(values, sizing, budget + 20 * self.free)

    def cheapest(self, values: Values, sizings: list[Sizing]) -> Sizing | None:
        """Of those that can serve `values`."""
        covering = [sizing for sizing in sizings if _covers(sizing, values)]
        return min(covering, key=functools.partial(self.seconds_on, values), default=None)

    def _within(self, name: str, size: int) -> int:
        return int(min(size, self.segment.symbols[name].upper))

    def _fits_memory(self, values: Values, padded: Values) -> bool:
        held = self.segment.cost.held_bytes
        return sizes.amount(held, {**values, **padded}) - sizes.amount(held, values) <= _SPARE_BYTES

    def _named_buckets(self, name: str) -> list[int]:
        """Axes that Dynamo has found equal share a symbol, and so their buckets."""
        stated = self.options.axis_buckets
        return sorted(size for axis, own in stated if self.axes.get(axis) == name for size in own)

    def _stated(self, name: str, value: int) -> int | None:
        """The smallest of the user's buckets that holds `value`."""
        if name in self.segment.exact:
            return None
        buckets = self._named_buckets(name) or self.options.buckets
        return next((bucket for bucket in buckets if bucket >= value), None)

    def _is_within(self, values: Values, sizing: Sizing, seconds: float) -> bool:
        return self.seconds_on(values, sizing) <= seconds + self.free

    def _unbacked(self, names: Values) -> list[str]:
        return [name for name in names if self.segment.symbols[name].unbacked]

    def _capacities(self, values: Values) -> dict[str, int]:
        paddable = {name: value for name, value in values.items() if name not in self.segment.exact}
        wanted = dict(values)
        if len(unbacked := self._unbacked(paddable)) > 1 and not self.options.buckets:
            shared = dict.fromkeys(unbacked, max(values[name] for name in unbacked))
            if self.seconds(wanted | shared) <= 2 * self.seconds(values) + self.free:
                wanted |= shared
            wanted |= {name: int(wanted[name] * _UNBACKED_HEADROOM) for name in unbacked}
        capacities = {}
        for name, value in paddable.items():
            # Equal sizes tend to change together, as the lengths of a cache's layers do.
            alike = [other for other in paddable if values[other] == value]
            stated = self._stated(name, value)
            if stated is not None and stated < self.segment.symbols[name].lower:
                continue  # A bundle also takes a size of one, for which nothing was traced.
            rung = stated or self._rung(wanted[name], alike, values, wanted)
            if name not in self.changing and not (stated and self._named_buckets(name)):
                # Pad a size that has not changed yet only if it is expected to, and that is cheap.
                expected = stated or (self.segment.symbols[name].has_changed and len(paddable) == 1)
                waste = self._waste(alike, value, rung, values, wanted)[0]
                if not expected or waste > 20 * self.free:
                    continue
            capacities[name] = max(value, self._within(name, rung))
            wanted[name] = capacities[name]
        return self._without_dear_divisors(capacities, values)

    def _without_dear_divisors(self, capacities: dict[str, int], values: Values) -> dict[str, int]:
        """A quotient needs room for its smallest divisor: ``[n // m, m]`` is padded to n x m."""
        written, symbols = self.segment.cost.activation_bytes, self.segment.symbols
        quotients = (call for call in sizes.calls_in(written) if call.function == "floordiv")
        if not (divisors := sizes.symbols_of(*(q.args[1] for q in quotients)) & capacities.keys()):
            return capacities
        ranges = {n: sizes.symbol(n, symbols[n].lower, top) for n, top in capacities.items()}
        padded_bytes = sizes.bounds(sizes.substitute(written, {**values, **ranges}))[1]
        excess = padded_bytes - sizes.amount(written, {**values, **capacities})
        if excess / self.rates.activation_bytes <= self.free:
            return capacities
        return {name: top for name, top in capacities.items() if name not in divisors}

    def _waste(
        self, names: list[str], size: int, capacity: int, values: Values, padded: Values
    ) -> tuple[float, float]:
        """The seconds that padding `names` adds, and those without. `padded` has the others."""
        true = {**values, **dict.fromkeys(names, size)}
        least, most = (
            self.seconds(true, {**padded, **dict.fromkeys(names, n)}) for n in (size, capacity)
        )
        return most - least, least

    def _rung(self, size: int, names: list[str], values: Values, padded: Values) -> int:
        """The top of the widest step, among those that hold `size`, that wastes little."""
        for first, ratio in ((256, 16), (16, 4), (16, 2), (1, 2)):
            low, high = _geometric_step(size, first, ratio)
            if ratio > 2 and not self._fits_memory(
                values, {**padded, **dict.fromkeys(names, high)}
            ):
                continue
            waste, least = self._waste(names, low, high, values, padded)
            if waste <= max(self.free, 0.05 * least):
                return high
            if ratio == 2 and waste <= min(1.2 * least, 20 * self.free):
                return high
        low, high = _part_of_doubling(size, 2)
        is_dear = self._waste(names, low, high, values, padded)[0] > 40 * self.free
        # Finer steps everywhere would double the compilations, and large sizes waste the most.
        return _part_of_doubling(size, 4)[1] if is_dear and size > 256 else high


def _respects(sizing: Sizing, stated: Mapping[str, int | None]) -> bool:
    """Whether nothing is padded beyond the bucket that the user has stated for it."""
    return all(capacity <= (stated[name] or capacity) for name, capacity in sizing.capacities)


def _covers(sizing: Sizing, values: Values) -> bool:
    return all(values.get(name) == value for name, value in sizing.exact) and all(
        values[name] <= capacity for name, capacity in sizing.capacities
    )
