"""Estimate each segment's work as a function of its sizes."""

from dynaxla.ir import sizes
from dynaxla.ir.plan import Cost, Node, Place, Plan, TensorType, Var
from dynaxla.ir.sizes import Dim
from dynaxla.options import Options

_LOOKUPS = ("aten.embedding.default", "aten.index_select.default", "aten.index.Tensor")


def _elements(var: Var) -> Dim:
    return sizes.numel(var.type.shape) if isinstance(var.type, TensorType) else 0


def _bytes(var: Var) -> Dim:
    return _elements(var) * var.type.dtype.itemsize if isinstance(var.type, TensorType) else 0


def _multiply_adds(node: Node) -> Dim:
    name = node.op.name.split(".")[1]
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return _elements(node.results[0]) * node.args[-1].tensor.shape[-2]
    if name == "convolution":
        return _elements(node.results[0]) * sizes.numel(node.args[1].tensor.shape[1:])
    if name == "convolution_backward":
        return 2 * _elements(node.args[0]) * sizes.numel(node.args[2].tensor.shape[1:])
    if "attention" in name:
        backward = name.endswith("backward")
        query, key = node.args[backward : backward + 2]
        return (5 if backward else 2) * _elements(query) * key.tensor.shape[-2]
    return 0


def estimate(plan: Plan, options: Options) -> None:
    for segment in plan.segments:
        if not segment.sizing:
            continue
        computed = [node for node in segment.nodes if node.place is Place.XLA]
        tables = {node.args[0] for node in computed if node.op.name in _LOOKUPS}
        segment.cost = Cost(
            flops=2 * sum(map(_multiply_adds, computed)),
            weight_bytes=sum(_bytes(var) for var in segment.inputs if var not in tables),
            activation_bytes=sum(_bytes(var) for node in computed for var in node.results),
        )
