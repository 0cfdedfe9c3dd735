"""Fuse cross entropy over many classes, with the linear layer before it where that is possible.

This rewrites Dynamo's graph, so that autograd derives the backward pass of all that is moved.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dynaxla.compat.forward_ad import enters_dual_level
from dynaxla.compat.symbolic import sample
from dynaxla.compat.tensors import is_plain_example, was_written
from dynaxla.frontend import loss_gradients  # noqa: F401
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
    """How the logits come about. Each step does to a tensor's rows what was done to theirs."""

    node: fx.Node
    steps: list[Step]
    chain: list[fx.Node]


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _log_softmax_input(node: Any) -> fx.Node | None:
    """If `node` normalizes the second axis, where `F.nll_loss` looks for the classes."""
    if not isinstance(node, fx.Node) or len(node.users) > 1 or not node.args:
        return None
    dim = node.kwargs.get("dim", node.args[1] if len(node.args) > 1 else None)
    is_match = node.target in (F.log_softmax, torch.log_softmax, "log_softmax")
    if not is_match or dim not in (1, 1 - _example(node).ndim) or was_written(_example(node)):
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


def _wanted_gradients(layer: fx.Node) -> list[bool]:
    """For the input, the matrix and the bias."""
    operands = [_example(operand) for operand in (*layer.args, None)[:3]]
    return [x is not None and x.requires_grad and _example(layer).requires_grad for x in operands]


def _saves_memory(layer: fx.Node, loss: fx.Node) -> bool:
    """Whether what the fused op keeps for backward is well below the log-probabilities.

    Sizes that change count as they are now: smaller ones will not raise the peak.
    """
    x, wanted = _example(layer.args[0]), _wanted_gradients(layer)
    rows, width, classes = map(
        sample, (math.prod(x.shape[:-1]), x.shape[-1], _example(layer).shape[-1])
    )
    if not rows or not width:
        return False
    if not any(wanted):
        return True
    # Each gradient is kept in float32 at least, and perhaps with a copy of its operand.
    kept = rows * width + (classes * width if wanted[1] or not wanted[0] else 0)
    itemsize = _example(loss).dtype.itemsize
    return 2 * kept * max(itemsize, 4) <= rows * classes * itemsize


class _Fuser:
    def __init__(self, node: fx.Node, given: dict[str, Any]) -> None:
        self.node, self.given, self.graph = node, given, node.graph
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)

    def proxy(self, argument: Any) -> Any:
        return fx.Proxy(argument, self.tracer) if isinstance(argument, fx.Node) else argument

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, args, kwargs)

    def loss_operands(self) -> list[Any]:
        target, weight, ignored = (
            self.proxy(self.given[name]) for name in ("target", "weight", "ignore_index")
        )
        return [target.flatten(), weight, _REDUCTIONS[self.given["reduction"]], ignored]

    def with_layer(self, layer: _Layer) -> fx.Node:
        arguments: list[Any] = [*layer.node.args, None][:3]
        logits, wanted = _example(layer.node), _wanted_gradients(layer.node)
        # They may be written before backward reads them. Only the matrix is dear to copy, and
        # eager's backward reads that too for the input's gradient.
        copies = True, was_written(_example(arguments[1])) or not wanted[0], True
        with self.graph.inserting_before(layer.node):
            x, matrix, bias = (
                operand and self.proxy(operand).to(logits.dtype, copy=copy)
                for operand, copy in zip(arguments, copies, strict=True)
            )
        with self.graph.inserting_before(self.node):
            matrix = matrix if layer.node.target is F.linear else matrix.t()
            (target, *loss), is_read = self.loss_operands(), None
            if any(node.target is operator.getitem for node in layer.chain):
                # The rows that are sliced away stay, for a NaN in them reaches eager's gradients.
                column = x[..., :1]
                every = self.call(torch.arange, column.numel(), device=logits.device)
                read = functools.reduce(lambda x, step: step(x), layer.steps, every.view_as(column))
                is_read = self.call(torch.zeros_like, every, dtype=torch.bool)
                is_read = is_read.index_fill(0, read.flatten(), True)
                ignored = self.call(torch.full_like, every, loss[-1])
                target = ignored.index_copy(0, read.flatten(), target)
            operands = x.flatten(0, -2), matrix, bias, is_read, target, *loss
            dtype = _example(self.node).dtype
            return self.call(ops.linear_cross_entropy.default, *operands, dtype, wanted)[0].node

    def alone(self) -> fx.Node:
        with self.graph.inserting_before(self.node):
            logits = self.proxy(self.given["input"]).to(_example(self.node).dtype)
            return self.call(ops.cross_entropy.default, logits, *self.loss_operands())[0].node

    def rewrite(self) -> None:
        node, logits = self.node, self.given["input"]
        layer = _layer_behind(logits) if self.given["reduction"] != "none" else None
        in_one_mode = layer and _example(layer.node).requires_grad == _example(node).requires_grad
        if layer and in_one_mode and _saves_memory(layer.node, node):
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
    # The fused ops have no formulas for forward-mode differentiation.
    if any(enters_dual_level(node.target) for node in module.graph.nodes):
        return
    losses = [(node, given) for node in module.graph.nodes if (given := _loss_arguments(node))]
    for node, given in losses:
        _Fuser(node, given).rewrite()
    if losses:
        module.recompile()
