"""With ``freeze``, compute once whatever depends on weights alone, and arrange for more of that."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from dynaxla import targets
from dynaxla.compat.operators import aten, operator_of
from dynaxla.ir import sizes
from dynaxla.ir.analysis import Analysis
from dynaxla.ir.patterns import Capture, Match, Pattern
from dynaxla.ir.plan import Graph, Node, Place, Plan, TensorType, Var, map_leaves
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options

_BATCH_NORM = Pattern(
    aten._native_batch_norm_legit_no_training.default,
    *map(Capture, ("x", "weight", "bias", "mean", "variance", "momentum", "eps")),
)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten._int_mm.default)


def of_weights(body: Callable[..., Any], *weights: torch.Tensor) -> Any:
    """The runtime keeps this call's results for as long as the weights stay the same."""
    return body(*weights)


def _bytes(var: Var) -> Any:
    return sizes.numel(var.tensor.shape) * var.tensor.dtype.itemsize


class _Freezer:
    def __init__(self, rewriter: Rewriter) -> None:
        plan, self.rewriter, self.analysis = rewriter.plan, rewriter, rewriter.analysis
        writes = [node.args[0] for node in plan.graph.nodes if node.place is Place.WRITE_BACK]
        written = {self.analysis.root(var) for var in writes}
        self.weights = {
            var
            for var in plan.parameters
            if var not in written and not sizes.symbols_of(*var.tensor.shape) and _bytes(var)
        }

    def is_weight(self, var: Var | None) -> bool:
        """Or absent, or a view of one."""
        return var is None or self.analysis.root(var) in self.weights

    def fold_batch_norm(self, rewriter: Rewriter, match: Match) -> list[Var | None] | None:
        """Into one scale and one shift, as eager does.

        Scaling a convolution's kernel instead would spare no pass over memory, and would spread
        an infinite scale, or overflow, where eager does not.
        """
        x, norm = match["x"], [match[name] for name in ("weight", "bias", "mean", "variance")]
        # In half precision, the scale and the shift would be rounded.
        is_wide = {v.tensor.dtype for v in (x, *norm) if v} in ({torch.float32}, {torch.float64})
        has_statistics = any(map(self.analysis.is_used, match.root.results[1:]))
        if not is_wide or has_statistics or not all(map(self.is_weight, norm)):
            return None
        emit, (gain, bias, mean, variance) = rewriter.emit, norm
        scale = emit(aten.rsqrt.default, emit(aten.add.Tensor, variance, match["eps"]))
        scale = emit(aten.mul.Tensor, scale, gain) if gain else scale
        shift = emit(aten.neg.default, emit(aten.mul.Tensor, mean, scale))
        shift = emit(aten.add.Tensor, shift, bias) if bias else shift
        by_channel = [-1] + [1] * (len(x.tensor.shape) - 2)
        scale, shift = (emit(aten.view.default, var, by_channel) for var in (scale, shift))
        return [emit(aten.add.Tensor, emit(aten.mul.Tensor, x, scale), shift), None, None]

    def lay_out_kernels(self) -> None:
        rewriter = self.rewriter
        for node in rewriter.nodes():
            if node.op.function is not aten.convolution.default or not self.is_weight(node.args[1]):
                continue
            x, kernel, *rest = node.args
            if node.op.bind(node.args, node.kwargs)["transposed"]:
                continue
            order = targets.for_node(rewriter.plan, node).kernel_order(kernel.tensor.shape)
            if order != kernel.tensor.order:
                permuted = rewriter.emit(aten.permute.default, kernel, order)
                stored = rewriter.emit(
                    aten.clone.default, permuted, memory_format=torch.contiguous_format
                )
                back = [order.index(axis) for axis in range(len(order))]
                rewriter.update(
                    node, args=[x, rewriter.emit(aten.permute.default, stored, back), *rest]
                )

    def pack_matrices(self) -> set[Var]:
        """Each product reads its matrix as unpacked again. Returns those copies.

        They must stay in the graph, where the target sees through them, and never makes them.
        """
        rewriter, packed, unpacked = self.rewriter, dict[str, Var](), set[Var]()

        def copy(var: Var, order: list[int]) -> Var:
            moved = rewriter.emit(aten.permute.default, var, order)
            return rewriter.emit(aten.clone.default, moved, memory_format=torch.contiguous_format)

        for node in rewriter.nodes():
            if not (split := self._split_for_panels(node)):
                continue
            *others, matrix = node.args
            # A layer that runs several times is packed once.
            if (key := self._view_key(matrix)) not in packed:
                packed[key] = copy(rewriter.emit(aten.view.default, matrix, split), [2, 0, 3, 1])
            unpacked.add(again := copy(packed[key], [1, 3, 0, 2]))
            matrix = rewriter.emit(aten.view.default, again, list(matrix.tensor.shape))
            rewriter.update(node, args=[*others, matrix])
        return unpacked

    def _split_for_panels(self, node: Node) -> list[int] | None:
        if node.op.function not in _PRODUCTS:
            return None
        plan, (x, matrix) = self.rewriter.plan, node.args[-2:]
        if (
            self.is_weight(x)
            or not self.is_weight(matrix)
            or sizes.symbols_of(*matrix.tensor.shape)
        ):
            return None
        (length, columns), rows = matrix.tensor.shape, x.tensor.shape[0]
        if x.tensor.dtype != matrix.tensor.dtype:
            return None
        target = targets.for_node(plan, node)
        if not (panel := target.panel_shape(sizes.substitute(rows, plan.samples), matrix.tensor)):
            return None
        width, run = panel
        return [length // run, run, columns // width, width]

    def _view_key(self, var: Var) -> str:
        """Equal for the same view of the same tensor."""
        views, root = self.analysis.chain(var)
        path = [(view.op, view.args[1:], len(view.results) > 1 and view) for view in views]
        return repr([root, path, var.tensor])

    def _linear_key(self, node: Node) -> str | None:
        """Equal for linear layers that can be one: the same input, and weights of one kind."""
        if node.op.function not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return None
        *bias, x, matrix = node.args
        is_vector = all(
            b.tensor.shape == matrix.tensor.shape[1:] for b in bias if self.is_weight(b)
        )
        if self.is_weight(x) or not all(map(self.is_weight, [matrix, *bias])) or not is_vector:
            return None
        return repr([node.op, self._view_key(x), matrix.tensor.order])

    def _is_still_held(self, group: list[Node], since: list[Node]) -> bool:
        """Whether the layers' results, or as much that was made from them, outlive `since`."""
        analysis, samples, passed = self.analysis, self.rewriter.plan.samples, set(since)
        results = [node.results[0] for node in group]
        derived = set(results)
        for node in since:
            if derived.intersection(node.reads()):
                derived.update(v for v in node.results if isinstance(v.type, TensorType))
        held = {
            analysis.root(var)
            for var in derived
            if var in analysis.outputs or not passed.issuperset(analysis.users(var))
        }
        spare = sum(map(_bytes, held)) - sum(map(_bytes, results))
        return sizes.substitute(spare, samples) >= 0

    def _mergeable_layers(self) -> list[list[Node]]:
        """Only those whose results are in memory at the same time in any case."""
        nodes, groups = list(self.rewriter.nodes()), list[list[Node]]()
        latest: dict[str, tuple[int, list[Node]]] = {}
        for position, node in enumerate(nodes):
            if key := self._linear_key(node):
                start, group = latest.get(key, (position, []))
                if not group or not self._is_still_held(group, nodes[start:position]):
                    latest[key] = position, (group := [])
                    groups.append(group)
                group.append(node)
        return [group for group in groups if len(group) > 1]

    def merge_linear_layers(self) -> None:
        """Such as those for queries, keys and values."""
        rewriter = self.rewriter
        for group in self._mergeable_layers():
            rewriter.anchor = first = group[0]
            *biases, _, matrices = zip(*(node.args for node in group), strict=True)
            # The later layers' views of their weights may not exist yet.
            rows = [rewriter.emit(aten.t.default, self._repeated(matrix)) for matrix in matrices]
            matrix = rewriter.emit(aten.t.default, rewriter.emit(aten.cat.default, rows, 0))
            bias = [rewriter.emit(aten.cat.default, [*map(self._repeated, b)], 0) for b in biases]
            self.weights.add(self.analysis.root(matrix))
            joined = rewriter.emit(first.op.function, *bias, first.args[-2], matrix)
            widths = [matrix.tensor.shape[1] for matrix in matrices]
            parts = rewriter.emit(aten.split_with_sizes.default, joined, widths, 1)
            for node, part in zip(group, parts, strict=True):
                rewriter.replace(node, part)
        rewriter.anchor = None

    def _repeated(self, var: Var) -> Var:
        views, value = self.analysis.chain(var)
        for view, wanted in zip(views, [*(v.args[0] for v in views[1:]), var], strict=False):
            made = self.rewriter.emit(view.op.function, value, *view.args[1:], **view.kwargs)
            value = made[view.results.index(wanted)] if view.returns_many else made
        return value


def _can_run_once(node: Node) -> bool:
    is_pure = node.op.is_builtin and not (
        node.uses_rng or node.mutates or node.traits.uninitialized
    )
    has_tensors = node.results and all(isinstance(v.type, TensorType) for v in node.results)
    return bool(is_pure and has_tensors and not node.symbols() and not node.subgraphs())


def _hoist(plan: Plan, weights: set[Var], staying: set[Var]) -> None:
    analysis = Analysis(plan.graph)
    staying = staying | {analysis.root(var) for var in analysis.outputs}
    known, chosen = set(weights), []
    for node in plan.graph.nodes:
        reads = node.reads()
        if not reads or not known.issuperset(reads) or not _can_run_once(node):
            continue
        # What grows, as a quantized weight when it is widened, is cheaper to read as it is.
        grows = sum(map(_bytes, node.results)) > sum(_bytes(analysis.root(var)) for var in reads)
        if node.traits.view or not (grows or staying.intersection(node.results)):
            known.update(node.results)
            chosen.append(node)
    computed = {node for node in chosen if not node.traits.view}
    rest = [node for node in plan.graph.nodes if node not in computed]
    used = _needed(rest, set(chosen), analysis)
    results = [var for node in chosen if node in computed for var in node.results if var in used]
    if not results:
        return
    needed, body = set(results), list[Node]()
    for node in reversed(chosen):
        if needed.intersection(node.results):
            needed.update(node.reads())
            body.insert(0, node)
    inputs = [var for var in plan.graph.inputs if var in needed]
    own = {v: plan.new_var(v.type) for v in (*inputs, *(v for n in body for v in n.results))}

    def renamed(value: Any) -> Any:
        return map_leaves(lambda leaf: own[leaf] if isinstance(leaf, Var) else leaf, value)

    copies = [
        dataclasses.replace(
            n, args=renamed(n.args), kwargs=renamed(n.kwargs), results=renamed(n.results)
        )
        for n in body
    ]
    graph = Graph(renamed(inputs), copies, renamed(results))
    once = Node(operator_of(of_weights), [graph, *inputs], {}, results, True, place=Place.HOST)
    used = _needed(rest, set(chosen), analysis)
    plan.graph.nodes = [once, *(n for n in rest if n not in chosen or used.intersection(n.results))]
    plan.parameters = [*plan.parameters, *results]


def _needed(rest: list[Node], views: set[Node], analysis: Analysis) -> set[Var]:
    """What the graph still reads. A view of weights counts only if it is itself read."""
    needed = set(analysis.outputs)
    for node in reversed(rest):
        if node not in views or needed.intersection(node.results):
            needed.update(node.reads())
    return needed


def freeze(plan: Plan, options: Options) -> None:
    if not (options.freeze and options.functionalize and plan.is_inference):
        return
    with Rewriter(plan) as rewriter:
        freezer = _Freezer(rewriter)
        weights = set(freezer.weights)
        rewriter.apply(_BATCH_NORM, freezer.fold_batch_norm)
        freezer.lay_out_kernels()
        freezer.merge_linear_layers()
        unpacked = freezer.pack_matrices() if options.kernels == "auto" else set()
    _hoist(plan, weights, unpacked)
