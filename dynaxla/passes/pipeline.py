"""The passes, in order."""

import logging
from collections.abc import Callable

from dynaxla import targets
from dynaxla.ir import verifier
from dynaxla.ir.plan import Plan
from dynaxla.ir.printer import plan_text
from dynaxla.ir.read_only import make_read_only
from dynaxla.options import Options
from dynaxla.passes import (
    costs,
    data_dependent,
    dead_code,
    delegation,
    donations,
    error_checks,
    expanded_inputs,
    freezing,
    grouped_heads,
    growing,
    padding,
    partition,
    placement,
    rematerialization,
    rng_seeds,
    row_writes,
    storage_offsets,
    write_backs,
)

log = logging.getLogger("dynaxla")

PASSES: list[Callable[[Plan, Options], None]] = [
    error_checks.drop_tokens,
    data_dependent.count_first,
    write_backs.defer,
    grouped_heads.unrepeat,
    freezing.freeze,
    dead_code.remove,
    rng_seeds.insert,
    placement.place,
    storage_offsets.follow_inputs,
    row_writes.narrow_write_backs,
    dead_code.remove,
    delegation.delegate,
    expanded_inputs.narrow,
    rematerialization.delay,
    partition.split,
    donations.pair,
    growing.flatten_transfers,
    padding.find_exact_symbols,
    costs.estimate,
]


always_verify = False
"""Check the Plan after each pass, as the option `verify` does. The tests set this."""


def _verify(plan: Plan, after: str) -> None:
    try:
        verifier.verify(plan)
    except verifier.MalformedPlan as fault:
        fault.add_note(f"after {after}, in\n{plan_text(plan)}")
        raise


def run(plan: Plan, options: Options) -> Plan:
    plan.target = plan.target or targets.requested(options)
    verifies = always_verify or options.verify
    if verifies:
        _verify(plan, "the import")
    for each in PASSES:
        each(plan, options)
        if verifies:
            _verify(plan, f"{each.__module__}.{each.__name__}")
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s", plan_text(plan))
    return make_read_only(plan)
