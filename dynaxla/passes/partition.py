"""Turn the placed nodes into steps: XLA segments, and single calls between them.

A view that leaves XLA is made in ATen from its base, which costs no copy and gives it eager's
strides, offset and aliasing.
"""

import dataclasses
from collections import Counter

from dynaxla import targets
from dynaxla.ir.analysis import Analysis, is_xla_view
from dynaxla.ir.plan import Node, Place, Plan, Segment, TensorType, Var
from dynaxla.options import Options
from dynaxla.passes.schedule import phases


class _Partition:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.phase = phases(plan)
        self.analysis = Analysis(plan.graph)
        self.position = {node: position for position, node in enumerate(plan.graph.nodes)}
        self.segments: dict[int, list[Node]] = {}
        for node, phase in self.phase.items():
            if node.place is Place.XLA:
                self.segments.setdefault(phase, []).append(node)
        self.exported = self._exports()
        self.on_host = set(self.exported)

    def views_behind(self, var: Var) -> list[Node]:
        return self.analysis.chain(var, is_xla_view)[0]

    def base_of(self, var: Var) -> Var:
        return self.analysis.root(var, is_xla_view)

    def phase_of(self, var: Var) -> int:
        node = self.analysis.producer(self.base_of(var))
        return self.phase[node] if node else 0

    def _exports(self) -> dict[Var, int]:
        """What each segment must hand out, with its phase."""
        wanted = dict.fromkeys(self.plan.output_vars())
        for node, phase in self.phase.items():
            for var in node.reads():
                if node.place is not Place.XLA:
                    wanted[var] = None
                elif self.phase_of(var) != phase:
                    wanted[self.base_of(var)] = None
        from_xla = [var for var in wanted if self.phase_of(var) % 2]
        uses = Counter(self.base_of(var) for var in from_xla)
        exports = {}
        for var in from_xla:
            chain, base = self.analysis.chain(var, is_xla_view)
            alone = uses[base] == 1 and all(self._can_stand_alone(view, base) for view in chain)
            exports[var if alone else base] = self.phase_of(var)
        return exports

    def _can_stand_alone(self, view: Node, base: Var) -> bool:
        """Whether XLA can hand out the view in place of its base, and no one could tell."""
        result = view.results[0].type
        return (
            view.traits.rearranging
            and isinstance(result, TensorType)
            and result.dense
            and all(self.phase_of(var) < self.phase_of(base) for var in self.plan.needs(view)[1:])
        )

    def segment(self, phase: int, name: str) -> Segment:
        nodes = set(self.segments[phase])
        outputs = [var for var, made_in in self.exported.items() if made_in == phase]
        for var in [*outputs, *(var for node in self.segments[phase] for var in node.reads())]:
            nodes.update(self.views_behind(var))
        ordered = sorted(nodes, key=self.position.__getitem__)
        made = {var for node in ordered for var in node.results}
        inputs = dict.fromkeys(v for node in ordered for v in node.reads() if v not in made)
        first = self.segments[phase][0]
        device, target = targets.device_of(first), targets.for_node(self.plan, first)
        return Segment(name, device, target.name, list(inputs), ordered, outputs)

    def host_views(self, variables: list[Var]) -> list[Node]:
        """The views still to be made in ATen before these variables can be read there."""
        steps = []
        for var in variables:
            if var not in self.on_host:
                for view in self.views_behind(var):
                    if not self.on_host.issuperset(view.results):
                        steps.append(dataclasses.replace(view, place=Place.HOST))
                        self.on_host.update(view.results)
        return steps


def split(plan: Plan, options: Options) -> None:
    partition = _Partition(plan)
    in_order = sorted(partition.phase, key=partition.phase.__getitem__)
    for node in in_order:
        phase = partition.phase[node]
        if node.place is not Place.XLA:
            plan.steps += [*partition.host_views(node.reads()), node]
        elif node is partition.segments[phase][0]:
            number = sorted(partition.segments).index(phase)
            plan.steps.append(partition.segment(phase, f"{plan.name}/{number}"))
    plan.steps += partition.host_views(plan.output_vars())
