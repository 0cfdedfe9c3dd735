"""The passes, in order."""

from collections.abc import Callable

from dynaxla.ir.plan import Plan
from dynaxla.options import Options
from dynaxla.passes import (
    costs,
    data_dependent,
    dead_code,
    padding,
    partition,
    placement,
    rematerialization,
    rng_seeds,
    row_writes,
    storage_offsets,
    write_backs,
)

PASSES: list[Callable[[Plan, Options], None]] = [
    data_dependent.count_first,
    write_backs.defer,
    dead_code.remove,
    rng_seeds.insert,
    placement.place,
    storage_offsets.follow_inputs,
    row_writes.narrow_write_backs,
    dead_code.remove,
    rematerialization.delay,
    partition.split,
    padding.find_exact_symbols,
    costs.estimate,
]


def run(plan: Plan, options: Options) -> Plan:
    for each in PASSES:
        each(plan, options)
    return plan
