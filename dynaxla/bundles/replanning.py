"""Plan a bundle's graph for this CPU."""

from dynaxla.bundles import graphs
from dynaxla.bundles.store import Signature
from dynaxla.compat.operators import aten, operator_of
from dynaxla.errors import FallbackError
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import Node, Plan, Var
from dynaxla.options import Options
from dynaxla.passes import pipeline
from dynaxla.portable.planning import as_result
from dynaxla.settings import Settings


def _is_contiguous(var: Var) -> bool:
    strides = var.tensor.strides
    return strides is not None and layout.is_dense(var.tensor.shape, strides, equal=sizes.same)


def plan_of(signature: Signature, text: bytes, settings: Settings, options: Options) -> Plan | None:
    """None if this release and this torch cannot run all of it on XLA."""
    try:
        plan = graphs.loads(text, signature["name"], settings)
    except graphs.NotPlain:
        return None
    graph, specs = plan.graph, signature["graph"]["inputs"]
    plan.parameters = [v for v, spec in zip(graph.inputs, specs, strict=True) if "weight" in spec]
    plan.is_inference = True
    pairs = list(zip(graph.outputs, signature["graph"]["written"], strict=True))
    graph.outputs = [as_result(plan, output) for output, written in pairs if written is None]
    for source, written in pairs:
        if written is not None:
            target = graph.inputs[written]
            # A copy hides which rows changed, which holds only for the strides that were traced.
            source = source if _is_contiguous(target) else as_result(plan, source)
            copy = operator_of(aten.copy_.default)
            graph.nodes.append(Node(copy, [target, source], {}, [plan.new_var(target.type)]))
    try:
        return pipeline.run(plan, options)
    except FallbackError:
        return None
