"""Order nodes into as few XLA segments as their dependencies allow.

Phases alternate: even ones run on the host and in ATen, odd ones are XLA segments. A view has no
phase of its own; whoever reads it depends on what the view depends on. Host steps run as early
as they can, so an assert on a size has run before any segment uses that size.
"""

from dynaxla.ir.plan import Node, Place, Plan, Var
from dynaxla.targets import device_of


def _keeps_its_order(node: Node) -> bool:
    """Random ops share the RNG; custom ops and collectives may have effects that we cannot see."""
    if node.place in (Place.FALLBACK, Place.REQUESTED) and not node.op.is_builtin:
        return True
    return node.uses_rng


def _dependencies(plan: Plan) -> dict[Node, set[Node]]:
    sources: dict[Var, set[Node]] = {}
    dependencies: dict[Node, set[Node]] = {}
    barrier: set[Node] = set()
    since_barrier: set[Node] = set()
    ordered: set[Node] = set()
    for node in plan.graph.nodes:
        before = set().union(*(sources.get(var, ()) for var in plan.needs(node)))
        if node.place is Place.VIEW:
            sources.update(dict.fromkeys(node.results, before))
            continue
        sources.update(dict.fromkeys(node.results, frozenset([node])))  # type: ignore[arg-type]
        before |= barrier
        if node.mutates:
            before |= since_barrier
            barrier, since_barrier = {node}, set()
        if _keeps_its_order(node):
            before, ordered = before | ordered, {node}
        since_barrier.add(node)
        dependencies[node] = before
    return dependencies


def phases(plan: Plan) -> dict[Node, int]:
    """The phase of every node but the views, in program order."""
    dependencies = _dependencies(plan)
    phase: dict[Node, int] = {}
    devices: dict[int, str] = {}
    for node, before in dependencies.items():
        earliest = max((phase[other] for other in before), default=0)
        phase[node] = earliest + (earliest % 2 != (node.place is Place.XLA))
        while (
            node.place is Place.XLA and devices.setdefault(phase[node], d := device_of(node)) != d
        ):
            phase[node] += 2
    _delay_until_needed(dependencies, phase, devices)
    return phase


def _delay_until_needed(
    dependencies: dict[Node, set[Node]], phase: dict[Node, int], devices: dict[int, str]
) -> None:
    """Compute masks, constants and the like in the segment that reads them, not in the first."""
    readers: dict[Node, list[Node]] = {node: [] for node in dependencies}
    anchored: set[Node] = set()
    for node, before in dependencies.items():
        for other in before:
            readers[other].append(node)
    for node, before in dependencies.items():
        feeds_host = any(reader.place is not Place.XLA for reader in readers[node])
        if node.place is Place.XLA and (feeds_host or not readers[node] or before & anchored):
            anchored.add(node)
    for node in reversed(dependencies):
        if node.place is Place.XLA and node not in anchored:
            latest = min(phase[reader] for reader in readers[node])
            if devices[latest] == devices[phase[node]]:
                phase[node] = latest
