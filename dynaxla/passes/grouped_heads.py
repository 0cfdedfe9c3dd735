"""Give attention the key and value heads as they are, where the model repeats them for it."""

from dynaxla.compat.operators import aten
from dynaxla.ir import sizes
from dynaxla.ir.analysis import Analysis
from dynaxla.ir.patterns import Capture, Pattern
from dynaxla.ir.plan import Plan, Var
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options

_EXPANDED = Pattern(aten.expand.default, Capture("grouped"), shared=True)
_REPEATED = Pattern(
    (aten.view.default, aten._unsafe_view.default),
    Pattern(aten.clone.default, _EXPANDED, named="copy", shared=True),
)


def _unrepeated(var: Var, analysis: Analysis) -> Var | None:
    """What ``repeat_interleave`` along the heads, or its spelling with `expand`, started from."""
    producer = analysis.producer(var)
    if not producer or not (match := _REPEATED.match(producer, analysis)):
        return None
    grouped, copied = match["grouped"].tensor.shape, match["copy"].results[0].tensor.shape
    if len(grouped) != 5 or not sizes.same(grouped[2], 1):
        return None
    batch, heads, _, length, width = grouped
    is_repeat = sizes.same_shape(copied, [batch, heads, copied[2], length, width])
    is_merged = sizes.same_shape(var.tensor.shape, [batch, heads * copied[2], length, width])
    # ATen's kernel, which may stand in, reads each row as one stretch of memory.
    has_rows = sizes.same((match["grouped"].tensor.strides or [0])[-1], 1)
    return match["grouped"] if is_repeat and is_merged and has_rows else None


def unrepeat(plan: Plan, options: Options) -> None:
    if not options.functionalize:
        return
    with Rewriter(plan) as rewriter:
        for node in rewriter.nodes():
            if node.op.function is not aten._scaled_dot_product_flash_attention_for_cpu.default:
                continue
            query, key, value, *rest = node.args
            key, value = (_unrepeated(var, rewriter.analysis) for var in (key, value))
            if key and value and sizes.same(key.tensor.shape[1], value.tensor.shape[1]):
                pair = [rewriter.emit(aten.squeeze.dim, var, 2) for var in (key, value)]
                rewriter.update(node, args=[query, *pair, *rest])
