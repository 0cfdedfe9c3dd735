"""Estimate each segment's work as a function of its sizes."""

from dynaxla import targets
from dynaxla.ir import sizes
from dynaxla.ir.plan import Cost, Node, Place, Plan, Segment, TensorType, Var
from dynaxla.ir.sizes import Dim
from dynaxla.options import Options

_RESHAPES = ("aten.view", "aten._unsafe_view")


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


def _skipping(plan: Plan, segment: Segment) -> tuple[set[Node], set[Var]]:
    """The nodes that spend no time on padding, and the values whose padding is never written."""
    target, nodes, values = targets.named(segment.target), set(), set[Var]()
    # What a product's kernel can still apply elementwise ops to.
    sums: set[Var] = set()
    for node in segment.nodes:
        if target.skips_padding(node, plan.settings):
            nodes.add(node)
            if not node.returns_many:
                sums.update(node.results)
            # Attention clears its padding.
            if not node.returns_many or not node.traits.multiply_adds:
                values.update(node.results)
        elif (node.op.is_pointwise or node.op.packet in _RESHAPES) and sums & set(node.reads()):
            sums.update(node.results)
    return nodes, values | sums


def estimate(plan: Plan, options: Options) -> None:
    samples = plan.samples
    for segment in plan.segments:
        if not segment.sizing:
            continue
        computed = [node for node in segment.nodes if node.place is Place.XLA]
        results = [var for node in computed for var in node.results]
        tables = {node.args[0] for node in computed if node.traits.lookup}
        skipping, unwritten = _skipping(plan, segment)
        largest = max(map(_bytes, results), key=lambda size: sizes.amount(size, samples), default=0)
        segment.cost = Cost(
            flops=2 * sum(_multiply_adds(node) for node in computed if node not in skipping),
            weight_bytes=sum(_bytes(var) for var in segment.inputs if var not in tables),
            activation_bytes=sum(_bytes(var) for var in results if var not in unwritten),
            true_flops=2 * sum(map(_multiply_adds, skipping)),
            held_bytes=largest + sum(map(_bytes, [*segment.inputs, *segment.outputs])),
        )
