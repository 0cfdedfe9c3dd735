"""Decide where each node runs: in XLA if its rule accepts it, otherwise in ATen, with a reason."""

import torch

from dynaxla import targets
from dynaxla.errors import FallbackError, Unsupported
from dynaxla.ir.analysis import Analysis
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var, leaves, map_leaves
from dynaxla.ir.sizes import Size
from dynaxla.lowering.table import rules_for
from dynaxla.options import Options

# Arguments of which a repr, or a variable's type, tells all that a rule can see.
_PLAIN = (Var, Size, int, float, str, torch.dtype, torch.device, torch.memory_format, type(None))


def _signature(node: Node) -> str | None:
    """Equal for the same op of a repeated layer; None where that cannot be told."""
    arguments = [*node.args, *node.kwargs.items(), *node.results]
    if not node.op.is_builtin or not all(isinstance(x, _PLAIN) for x in leaves(arguments)):
        return None
    types = map_leaves(lambda x: x.type if isinstance(x, Var) else x, arguments)
    return repr((node.op.name, types, sorted(node.symbols())))


def _is_host_step(node: Node) -> bool:
    if node.op.is_python:
        return not any(isinstance(v.type, TensorType) for v in (*node.reads(), *node.results))
    return node.traits.host


class _Placer:
    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan = plan
        self.options = options
        self.analysis = Analysis(plan.graph)
        self.computed_in_xla: set[Var] = set()
        self.known_symbols: set[str] = set()
        self.symbols_by_var = {info.var: name for name, info in plan.symbols.items()}
        self.accepted: dict[str, frozenset[str]] = {}
        self.note(plan.graph.inputs)

    def note(self, variables: list[Var]) -> None:
        self.known_symbols.update(
            self.symbols_by_var[v] for v in variables if v in self.symbols_by_var
        )

    def decide(self, node: Node) -> tuple[Place, str]:
        if node.traits.collective:
            return Place.REQUESTED, "collectives run in torch"
        if _is_host_step(node):
            return Place.HOST, ""
        if node.traits.mutating and node.op.is_builtin and not self.options.functionalize:
            return Place.REQUESTED, "its graph is not functionalized, so it stays in place"
        if node.uses_rng and self.options.random == "eager":
            return Place.REQUESTED, "random='eager' draws in ATen"
        if node.traits.view and self._must_view_real_memory(node):
            return Place.HOST, ""
        try:
            node.exact = self._try(node)
        except Unsupported as declined:
            return (Place.HOST, "") if node.traits.view else (Place.FALLBACK, str(declined))
        if node.traits.view:
            return Place.VIEW, ""
        self.computed_in_xla.update(node.results)
        return Place.XLA, ""

    def _must_view_real_memory(self, node: Node) -> bool:
        base = node.args[0]
        # as_strided may reach beyond its operand, at an offset that no guard has fixed.
        reaches_storage = node.traits.addresses_storage and base not in self.computed_in_xla
        return reaches_storage or self.analysis.is_mutated(base)

    def _try(self, node: Node) -> frozenset[str]:
        target = targets.for_node(self.plan, node)
        if not rules_for(node.op.name, target.rules):
            raise Unsupported("it has no rule")
        if targets.spans_devices(node):
            raise Unsupported("it changes the device")
        if node.results and not any(isinstance(v.type, TensorType) for v in node.results):
            raise Unsupported("its result is not a strided tensor of known size")
        if not (node.shape_symbols() | node.stride_symbols()) <= self.known_symbols:
            raise Unsupported("the size of its result depends on data")
        if (signature := _signature(node)) in self.accepted:
            return self.accepted[signature]
        exact = target.try_lowering(node, self.plan.symbols, self.plan.settings)
        if signature:
            self.accepted[signature] = exact
        return exact


def place(plan: Plan, options: Options) -> None:
    placer = _Placer(plan, options)
    for node in plan.graph.nodes:
        if node.place is None:
            node.place, node.reason = placer.decide(node)
        placer.note(list(node.results))
        if node.place is Place.FALLBACK and options.fallback == "error":
            where = f"\n  at {node.source}" if node.source else ""
            raise FallbackError(
                f"{node.op.name} would run in ATen, because {node.reason}, "
                f"and options={{'fallback': 'error'}} forbids that{where}"
            )
