"""Plan a functional FX graph as one segment, which needs neither ATen nor the host."""

import dataclasses
from typing import Any

import torch

from dynaxla import targets
from dynaxla.compat.operators import operator_of
from dynaxla.errors import DynaxlaError, FallbackError
from dynaxla.frontend.importer import import_graph
from dynaxla.hlo import Module
from dynaxla.ir.plan import Node, Place, Plan, Segment, Sizing, TensorType, Var
from dynaxla.lowering.table import PORTABLE
from dynaxla.options import Options
from dynaxla.passes import pipeline
from dynaxla.settings import Settings


class NotOneProgram(DynaxlaError, ValueError):
    """The graph computes no tensor, or computes on several devices."""


def refusal(verb: str, node: Node, reason: str) -> FallbackError:
    return FallbackError(f"cannot {verb} {node.describe()}\nbecause {reason}")


def _row_major(type_: TensorType) -> TensorType:
    return dataclasses.replace(type_, order=tuple(range(len(type_.shape))))


def as_result(plan: Plan, output: Any) -> Any:
    """A copy, so that XLA itself returns even an output that is a view or an input."""
    if not isinstance(output, Var) or not isinstance(output.type, TensorType):
        return output
    type_ = dataclasses.replace(_row_major(output.type), strides=None, offset=0, dense=True)
    result = plan.new_var(type_)
    plan.graph.nodes.append(Node(operator_of(torch.ops.aten.clone.default), [output], {}, [result]))
    return result


def _is_unbacked(plan: Plan, node: Node) -> bool:
    return any(plan.symbols[name].unbacked for name in node.shape_symbols() & plan.symbols.keys())


def _check_self_contained(plan: Plan, verb: str) -> None:
    for step in plan.steps:
        if isinstance(step, Segment):
            continue
        if step.place is not Place.HOST:
            raise refusal(verb, step, f"it would run in ATen: {step.reason}")
        if any(isinstance(var.type, TensorType) for var in step.results):
            raise refusal(verb, step, "it would run in ATen: it views a tensor's real memory")
        if step.op.name == "aten._local_scalar_dense.default":
            raise refusal(verb, step, "it reads a tensor's value on the host")
        if step.op.name == "aten.item.default":
            counted = (node for node in plan.graph.nodes if _is_unbacked(plan, node))
            raise refusal(verb, next(counted, step), "the size of its result depends on data")
    if len(plan.segments) != 1:
        raise NotOneProgram(
            f"cannot {verb} {plan.name}: it must return tensors, and compute them all on one device"
        )


def imported(module: torch.fx.GraphModule, name: str) -> Plan:
    """A Plan before its passes, which takes row-major tensors."""
    plan = import_graph(module, name)
    # The caller fixes every dtype and device, and these would pull their operands out of XLA.
    plan.graph.nodes = [
        n for n in plan.graph.nodes if n.op.packet != "aten._assert_tensor_metadata"
    ]
    for var in (*plan.graph.inputs, *plan.constants):
        if isinstance(var.type, TensorType):
            var.type = _row_major(var.type)
    return plan


def plan_for(module: torch.fx.GraphModule, name: str, verb: str) -> Plan:
    """A Plan whose segment takes and returns row-major tensors. Errors say "cannot `verb`"."""
    plan = imported(module, name)
    plan.graph.outputs = [as_result(plan, output) for output in plan.graph.outputs]
    plan.target = PORTABLE
    try:
        pipeline.run(plan, Options(fallback="error"))
    except FallbackError as error:
        refused = next((n for n in plan.graph.nodes if n.place is Place.FALLBACK), None)
        if refused is None:
            raise error
        raise refusal(verb, refused, f"it would run in ATen: {refused.reason}") from None
    _check_self_contained(plan, verb)
    return plan


def lower(segment: Segment, sizing: Sizing, traced: Settings) -> Module:
    """The segment of such a Plan, whose settings are `traced`, for one choice of sizes."""
    target = targets.named(segment.target)
    return target.lower(segment, sizing, target.settings(traced, target.unguarded()))
