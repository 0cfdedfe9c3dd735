"""Fuse cross entropy over many classes, with the linear layer before it where that is possible.

This rewrites Dynamo's graph, so that autograd derives the backward pass of all that is moved.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dynaxla.compat.tensors import is_plain_example, was_written
from dynaxla.lowering.fused_ops import ops

# With fewer, the logits are no larger than other activations.
_FEWEST_CLASSES = 1024
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "squeeze", torch.reshape, torch.flatten)
_CASTS = ("float", "to")
_PRODUCTS = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")

map_arguments: Callable[..., Any] = fx.map_arg
Step = Callable[[Any], Any]


class _Layer(NamedTuple):
    """How the logits come about. Each `step` does to the layer's input what was done to them."""

    node: fx.Node
    steps: list[Step]
    chain: list[fx.Node]


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _is_last_axis(dim: Any, x: fx.Node) -> bool:
    return isinstance(dim, int) and dim in (-1, _example(x).ndim - 1)


def _log_softmax_input(node: Any) -> fx.Node | None:
    if not isinstance(node, fx.Node) or len(node.users) > 1 or not node.args:
        return None
    dim = node.kwargs.get("dim", node.args[1] if len(node.args) > 1 else None)
    is_match = node.target in (F.log_softmax, torch.log_softmax, "log_softmax")
    if not is_match or not _is_last_axis(dim, node) or was_written(_example(node)):
        return None
    source: Any = node.args[0]
    return source if _example(source).dtype is _example(node).dtype else None


def _loss_arguments(node: fx.Node) -> dict[str, Any] | None:
    """Those of `F.cross_entropy`, if the node amounts to a plain one on class indices."""
    if node.target not in (F.cross_entropy, F.nll_loss):
        return None
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    if node.target is F.nll_loss:
        given["input"] = _log_softmax_input(given["input"])
    smoothing = given.get("label_smoothing", 0)
    if given["size_average"] is not None or given["reduce"] is not None or smoothing != 0:
        return None
    logits, target, weight = (_example(given[name]) for name in ("input", "target", "weight"))
    tensors = [logits, target] if weight is None else [logits, target, weight]
    if not all(map(is_plain_example, tensors)) or target.dtype is not torch.int64:
        return None
    if logits.ndim < 2 or not isinstance(logits.shape[1], int) or logits.shape[1] < _FEWEST_CLASSES:
        return None
    rows = logits.shape[:1] + logits.shape[2:]
    has_rows = all(statically_known_true(a == b) for a, b in zip(rows, target.shape, strict=False))
    is_simple = weight is None or (
        not weight.requires_grad and weight.dtype is _example(node).dtype
    )
    return given if has_rows and is_simple and given["reduction"] in _REDUCTIONS else None


def _row_step(node: fx.Node) -> Step | None:
    """What `node` does to the rows of its operand, if it leaves each row as it is."""
    source, result = _example(next(iter(node.args), None)), _example(node)
    if not is_plain_example(source) or not is_plain_example(result) or not result.ndim:
        return None
    if not statically_known_true(source.shape[-1] == result.shape[-1]):
        return None
    if node.target in _CASTS:
        is_widening = result.dtype in (source.dtype, torch.promote_types(source.dtype, torch.float))
        return (lambda x: x) if is_widening and source.device == result.device else None
    if node.target in _RESHAPES and source.dtype is result.dtype and source.ndim >= 2:
        if result.ndim == 2:
            return lambda x: x.flatten(0, -2)
        pairs = zip(source.shape, result.shape, strict=False)
        is_same = source.ndim == result.ndim and all(
            statically_known_true(a == b) for a, b in pairs
        )
        return (lambda x: x) if is_same else None
    if node.target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        reaches_classes = Ellipsis in index or len(index) == source.ndim
        is_basic = all(part is Ellipsis or isinstance(part, slice) for part in index)
        if is_basic and (not reaches_classes or index[-1] in (Ellipsis, slice(None))):
            return lambda x: x[map_arguments(index, lambda part: fx.Proxy(part, x.tracer))]
    return None


def _moves_classes_second(node: fx.Node) -> bool:
    """As `F.cross_entropy` wants the logits of a batch of sequences."""
    order = node.args[1:] if isinstance(node.args[-1], int) else node.args[-1]
    if node.kwargs or _example(node).ndim != 3 or not isinstance(order, tuple | list):
        return False
    axes = [axis % 3 for axis in order if isinstance(axis, int)]
    is_swap = node.target in ("transpose", torch.transpose) and sorted(axes) == [1, 2]
    return is_swap or (node.target in ("permute", torch.permute) and axes == [0, 2, 1])


def _layer_behind(logits: fx.Node) -> _Layer | None:
    """The linear layer that makes `logits`, if nothing else reads what it makes."""
    node: Any = logits
    steps: list[Step] = []
    chain: list[fx.Node] = []
    if _example(logits).ndim > 2:
        if not node.args or len(node.users) > 1 or not _moves_classes_second(node):
            return None
        node, chain = node.args[0], [node]
    while len(node.users) == 1 and not was_written(_example(node)):
        chain.append(node)
        if node.target in (F.linear, *_PRODUCTS) and not node.kwargs:
            operands = [_example(operand) for operand in node.args if operand is not None]
            if not all(map(is_plain_example, operands)) or operands[0].ndim < 2:
                return None
            is_plain = [x.ndim for x in operands[1:]] in ([2], [2, 1])
            return _Layer(node, steps[::-1], chain) if is_plain else None
        if (step := _row_step(node)) is None:
            return None
        steps.append(step)
        node = node.args[0]
    return None


class _Fuser:
    def __init__(self, node: fx.Node, given: dict[str, Any]) -> None:
        self.node, self.given, self.graph = node, given, node.graph
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)

    def proxy(self, argument: Any) -> Any:
        return fx.Proxy(argument, self.tracer) if isinstance(argument, fx.Node) else argument

    def call(self, op: Any, operands: list[Any], *extra: Any) -> Any:
        target, weight, ignored = (
            self.proxy(self.given[n]) for n in ("target", "weight", "ignore_index")
        )
        loss = target.flatten(), weight, _REDUCTIONS[self.given["reduction"]], ignored
        results: Any = self.tracer.create_proxy("call_function", op, (*operands, *loss, *extra), {})
        return results[0]

    def with_layer(self, layer: _Layer) -> fx.Node:
        arguments: list[Any] = [*layer.node.args, None][:3]
        logits = _example(layer.node)
        with self.graph.inserting_before(layer.node):
            # Copies, in case of a write before the loss; XLA makes none. Autocast may have cast.
            x, matrix, bias = (a and self.proxy(a).to(logits.dtype, copy=True) for a in arguments)
        with self.graph.inserting_before(self.node):
            for step in layer.steps:
                x = step(x)
            matrix = matrix if layer.node.target is F.linear else matrix.t()
            wanted = [
                bool(a and _example(a).requires_grad and logits.requires_grad) for a in arguments
            ]
            operands = [x.flatten(0, -2), matrix, bias]
            dtype = _example(self.node).dtype
            return self.call(ops.linear_cross_entropy.default, operands, dtype, wanted).node

    def alone(self) -> fx.Node:
        with self.graph.inserting_before(self.node):
            logits = self.proxy(self.given["input"]).to(_example(self.node).dtype)
            return self.call(ops.cross_entropy.default, [logits]).node

    def rewrite(self) -> None:
        node, logits = self.node, self.given["input"]
        layer = _layer_behind(logits) if self.given["reduction"] != "none" else None
        if layer and _example(layer.node).requires_grad == _example(node).requires_grad:
            result, replaced = self.with_layer(layer), layer.chain
        elif _example(logits).ndim == 2 and _example(node).requires_grad:
            if was_written(_example(logits)):
                return
            result, replaced = self.alone(), []
        else:
            return
        for new in self.graph.nodes:
            # torch's AOTAutograd cache passes over a graph with a node that lacks this key.
            if new.op != "output" and "example_value" not in new.meta:
                new.meta |= {"example_value": None, "stack_trace": node.meta.get("stack_trace")}
        result.meta["example_value"] = _example(node)
        node.replace_all_uses_with(result)
        log_softmax = node.all_input_nodes[:1] if node.target is F.nll_loss else []
        for old in (node, *log_softmax, *replaced):
            if not old.users:
                self.graph.erase_node(old)


def fuse(module: fx.GraphModule) -> None:
    losses = [(node, given) for node in module.graph.nodes if (given := _loss_arguments(node))]
    for node, given in losses:
        _Fuser(node, given).rewrite()
    if losses:
        module.recompile()
