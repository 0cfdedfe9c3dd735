"""Estimate each segment's work as a function of its sizes."""

from dynaxla.ir import sizes
from dynaxla.ir.plan import Cost, Node, Place, Plan, TensorType, Var
from dynaxla.ir.sizes import Dim
from dynaxla.options import Options


def _elements(var: Var) -> Dim:
    return sizes.numel(var.type.shape) if isinstance(var.type, TensorType) else 0


def _bytes(var: Var) -> Dim:
    return _elements(var) * var.type.dtype.itemsize if isinstance(var.type, TensorType) else 0


def _multiply_adds(node: Node) -> Dim:
    count = node.traits.multiply_adds
    if count is None:
        return 0
    operands = [var.type.shape for var in node.reads() if isinstance(var.type, TensorType)]
    result = node.results[0].type
    return count(operands, result.shape if isinstance(result, TensorType) else ())


def estimate(plan: Plan, options: Options) -> None:
    for segment in plan.segments:
        if not segment.sizing:
            continue
        computed = [node for node in segment.nodes if node.place is Place.XLA]
        tables = {node.args[0] for node in computed if node.traits.lookup}
        segment.cost = Cost(
            flops=2 * sum(map(_multiply_adds, computed)),
            weight_bytes=sum(_bytes(var) for var in segment.inputs if var not in tables),
            activation_bytes=sum(_bytes(var) for node in computed for var in node.results),
        )
