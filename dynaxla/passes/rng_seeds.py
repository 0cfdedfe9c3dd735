"""Give each random op that XLA can run a seed, taken from torch's RNG on the host."""

import dataclasses

import torch

from dynaxla import devices, targets
from dynaxla.compat.operators import operator_of
from dynaxla.errors import Unsupported
from dynaxla.ir import traits
from dynaxla.ir.plan import Node, Place, Plan, Var
from dynaxla.ir.rewriter import Rewriter
from dynaxla.lowering.table import RULES
from dynaxla.options import Options
from dynaxla.targets import device_of


@traits.declare(random=True)
def next_seed(device: str, generator: torch.Generator | None = None) -> int:
    generator = generator or devices.generator_for(device)
    home = generator.device if generator else device
    return int(torch.empty((), dtype=torch.int64, device=home).random_(generator=generator))


@traits.declare(random=True)
def save_state_and_next_seed(device: str) -> tuple[torch.Tensor, int]:
    return devices.rng_state(device), next_seed(device)


@traits.declare(random=True)
def replayed_seed(device: str, state: torch.Tensor) -> int:
    return next_seed(device, devices.generator_for(device, state))


def _split(node: Node, seed: Var) -> tuple[Node, Node] | None:
    """The host step that makes `seed`, and the op that uses it.

    Checkpointing wraps a random op in ops that save and restore the generator's state; with those
    around the seed alone, its rematerialization in backward gets the seed that forward had.
    """
    seeded = dataclasses.replace(node, seed=seed)
    function, extra, results = next_seed, [], [seed]
    if node.op.name == "higher_order.run_and_save_rng_state":
        seeded.op, *seeded.args = node.args
        state, *seeded.results = node.results
        seeded.returns_many = len(seeded.results) > 1
        function, results = save_state_and_next_seed, [state, seed]  # type: ignore[assignment]
    elif node.op.name == "higher_order.run_with_rng_state":
        state, seeded.op, *seeded.args = node.args
        function, extra = replayed_seed, [state]  # type: ignore[assignment]
    if seeded.op.name not in RULES or not RULES[seeded.op.name].random:
        return None
    args = [device_of(seeded), *extra]
    return Node(
        operator_of(function), args, {}, results, len(results) > 1, place=Place.HOST
    ), seeded


def _unwrap_undrawn(rewriter: Rewriter, node: Node) -> None:
    """Checkpointing also wraps an op that might draw and does not, as attention without dropout."""
    saves = node.op.name == "higher_order.run_and_save_rng_state"
    if not saves and node.op.name != "higher_order.run_with_rng_state":
        return
    op, *args = node.args[not saves :]
    results = node.results[saves:]
    if not Node(op, args, node.kwargs, results).uses_rng:
        if saves:
            state = Node(operator_of(_no_state), [], {}, node.results[:1], place=Place.HOST)
            rewriter.add(state)
        rewriter.update(node, op=op, args=args, results=results, returns_many=len(results) > 1)


def _no_state() -> torch.Tensor:
    return torch.get_rng_state()


def insert(plan: Plan, options: Options) -> None:
    with Rewriter(plan) as rewriter:
        for node in rewriter.nodes():
            _unwrap_undrawn(rewriter, node)
            is_seeded = node.uses_rng and options.random != "eager"
            pair = _split(node, plan.new_var(int)) if is_seeded else None
            if pair is None:
                continue
            try:
                targets.for_node(plan, pair[1]).try_lowering(pair[1], plan.symbols, plan.settings)
            except Unsupported as declined:
                node.place, node.reason = Place.FALLBACK, str(declined)
                continue
            rewriter.erase(node)
            for part in pair:
                rewriter.add(part)
