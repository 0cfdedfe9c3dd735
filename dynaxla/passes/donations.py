"""On a resident device, let a segment write the graph's inputs in place."""

from collections import Counter

from dynaxla import targets
from dynaxla.compat.operators import aten
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Place, Plan, Segment, TensorType, Var
from dynaxla.options import Options


def _fits(target: Var, source: Var) -> bool:
    if not isinstance(old := target.type, TensorType) or not isinstance(
        new := source.type, TensorType
    ):
        return False
    is_alike = (old.dtype, old.order, old.device) == (new.dtype, new.order, new.device)
    return is_alike and old.dense and new.dense and sizes.same_shape(old.shape, new.shape)


def pair(plan: Plan, options: Options) -> None:
    """Only where no step can fail afterwards. The write-back stays, and finds its work done."""
    later: list[Node] = []
    for step in reversed(plan.steps):
        if isinstance(step, Segment):
            break
        later.append(step)
    else:
        return
    can_fail = any(n.place is not Place.WRITE_BACK and not n.traits.view for n in later)
    if can_fail or not targets.named(step.target).is_resident:
        return
    uses = Counter([*plan.output_vars(), *(var for node in later for var in node.reads())])
    inputs, outputs = set(step.inputs), set(step.outputs)
    writes = [node.args[:2] for node in later if node.op.function is aten.copy_.default]
    step.donations = tuple(
        (target, source)
        for target, source in reversed(writes)
        if target in inputs and source in outputs and uses[source] == 1 and _fits(target, source)
    )
