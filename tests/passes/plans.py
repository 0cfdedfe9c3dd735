"""Plans from plain functions, without Dynamo or XLA."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dynaxla.frontend.importer import import_graph
from dynaxla.ir.plan import leaves
from dynaxla.runtime import aten as aten_steps


def traced(fn, *args, mode="fake"):
    return import_graph(make_fx(fn, tracing_mode=mode)(*args), "f", list("xyzw")[: len(args)])


def names(nodes):
    return [node.op.function.__name__.removesuffix(".default") for node in nodes]


def interpret(plan, *args):
    """Run the graph in ATen."""
    slots = [*args, *[None] * (plan.slot_count - len(args))]
    with torch.no_grad():
        for node in plan.graph.nodes:
            aten_steps.step_for(node, plan.symbols)(slots)
    return list(leaves(aten_steps.reader(list(plan.graph.outputs), plan.symbols)(slots)))
