"""Keep a changing Python float an operand, by rewriting its uses in Dynamo's graph.

torch turns such a float back into a constant, and so traces a graph for each value, unless all
its uses are plain arithmetic with a tensor. So it is multiplied into a float64 scalar tensor,
and each op that took it is replaced by its form in `float_forms`, which takes that tensor.
"""

import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from dynaxla.frontend.float_forms import ALIASES, FORMS, SELECTIONS, refuses_overflow
from dynaxla.ir.plan import leaves, map_leaves
from dynaxla.lowering.half_precision import rounds_number
from dynaxla.options import Options

_FOREACH = {f"_foreach_{name}": name for name in FORMS}
_IN_PLACE = {f"{name}_": name for name in (*FORMS, *ALIASES, *_FOREACH)} | {
    f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow", "mod", "floordiv")
}
_PRODUCTS = (operator.mul, operator.imul, operator.truediv, operator.itruediv)


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _is_changing_float(argument: Any) -> bool:
    return isinstance(_example(argument), torch.SymFloat)


def _is_number(example: Any) -> bool:
    return type(example) in (int, float, torch.SymInt)


def _name(node: fx.Node) -> tuple[str, bool]:
    """What the node calls, by a name that all spellings share, and whether it is in place."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    module = getattr(node.target, "__module__", None) or "torch"
    # A custom op may have any name.
    if module.partition(".")[0] not in ("torch", "_operator") or module.startswith("torch._ops"):
        return "", False
    plain = _IN_PLACE.get(name, name)
    return ALIASES.get(plain, plain), name in _IN_PLACE


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.tracer = fx.proxy.GraphAppendingTracer(graph)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, args, kwargs)

    def proxy(self, argument: Any) -> Any:
        return fx.Proxy(argument, self.tracer) if isinstance(argument, fx.Node) else argument

    def as_tensor(self, number: Any) -> Any:
        return self.call(torch.ones, (), dtype=torch.float64) * self.proxy(number)

    def operand(self, name: str, key: str, argument: Any, like: Any, wide: torch.dtype) -> Any:
        """Parameter `key` of op `name`, as eager computes with it. See `half_precision`."""
        example, is_half = _example(argument), like.dtype.itemsize < 4
        if is_tensor := isinstance(example, torch.Tensor):
            x = self.proxy(argument)
        elif _is_changing_float(argument) or (is_half and _is_number(example)):
            x = self.as_tensor(argument)
        else:
            return self.proxy(argument)
        parameter = "self" if key == "input" else key
        rounds = rounds_number(f"aten.{name}", parameter, like.device.type, is_tensor)
        return (x.to(like.dtype) if rounds or (is_tensor and example.ndim) else x).to(wide)

    def assert_fits(self, number: fx.Node, dtype: torch.dtype) -> None:
        size = self.as_tensor(number).abs()
        overflows = (size > torch.finfo(dtype).max) & (size < math.inf)
        message = f"value cannot be converted to type {dtype} without overflow"
        self.call(torch.ops.aten._assert_async.msg, ~overflows, message)

    def apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], like: Any) -> Any:
        """Emit the form of op `name`, whose result is to be like the tensor `like`."""
        if refuses_overflow(name, like):
            for number in filter(_is_changing_float, leaves([args, list(kwargs.values())])):
                self.assert_fits(number, like.dtype)
        form, given = FORMS[name], _bind(name, list(args), kwargs) or {}
        # Eager computes in float32 for half precision, but not when it divides by a tensor.
        by_tensor = name in ("div", "floor_divide") and _is_changing_float(given["input"])
        wide = like.dtype if by_tensor else torch.promote_types(like.dtype, torch.float32)

        def selected(x: Any) -> Any:
            return self.as_tensor(x).to(like.dtype) if _is_changing_float(x) else self.proxy(x)

        for key, argument in given.items():
            if name in SELECTIONS:
                given[key] = map_leaves(selected, argument)
            else:
                given[key] = self.operand(name, key, argument, like, wide)
        if "like" in inspect.signature(form).parameters:
            given["like"] = like
        return form(**given).to(like.dtype)

    def reflect(self, node: fx.Node) -> tuple[str, list[Any]]:
        """Eager computes ``number * x`` and ``number / x`` as a product with the number last."""
        number, x = node.args
        if node.target in (operator.truediv, operator.itruediv):
            with self.graph.inserting_before(node):
                x = self.proxy(x).reciprocal().node
            x.meta.update(example_value=_example(node), stack_trace=node.meta.get("stack_trace"))
        return "mul", [x, number]

    def rewrite(self, node: fx.Node) -> None:
        name, in_place = _name(node)
        args, kwargs = list(node.args), dict(node.kwargs)
        if name in _FOREACH:
            self._unroll(node, _FOREACH[name], args, kwargs, in_place)
            return
        if name == "where" and node.op == "call_method":
            args[:2] = args[1::-1]
        given, like = _bind(name, args, kwargs), _example(node)
        if given is None or not _is_inexact(like) or isinstance(given.get("data"), list | tuple):
            return
        in_place = in_place or given.get("inplace") is True
        # `f += x` rebinds the name, and writes nothing.
        in_place = in_place and isinstance(_example(args[0]), torch.Tensor)
        if node.target in _PRODUCTS and _is_changing_float(args[0]):
            name, args = self.reflect(node)
        self._substitute(node, self._emit(node, name, args, kwargs, like, in_place))

    def _unroll(
        self, node: fx.Node, name: str, args: list[Any], kwargs: dict[str, Any], in_place: bool
    ) -> None:
        if name in ("addcmul", "addcdiv") and len(args) == 4:
            kwargs["value"] = args.pop()
        picks = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if _bind(name, args, kwargs) is None or len(picks) != len(node.users):
            return
        count = len(next(a for a in args if isinstance(a, list | tuple)))
        calls = [_item_of(args, kwargs, index) for index in range(count)]
        likes = [_example(a[0]) for a, _ in calls] if in_place else _example(node)
        if all(map(_is_inexact, likes)):
            for index, call in enumerate(calls):
                result = self._emit(node, name, *call, likes[index], in_place)
                if index in picks:
                    self._substitute(picks[index], result)
            self.graph.erase_node(node)

    def _emit(
        self, node: fx.Node, name: str, args: list[Any], kwargs: Any, like: Any, in_place: bool
    ) -> fx.Node:
        first = node.prev
        with self.graph.inserting_before(node):
            if in_place:
                # Backward may need the old values, which the write is about to replace.
                target = fx.Proxy(args[0], self.tracer)
                old = target.clone().node
                old.meta["example_value"] = _example(args[0])
                args = [old if argument is args[0] else argument for argument in args]
            result = self.apply(name, args, kwargs, like)
            result = target.copy_(result) if in_place else result
        while (first := first.next) is not node:
            first.meta["stack_trace"] = node.meta.get("stack_trace")
            # torch's AOTAutograd cache passes over a graph with a node that lacks this key.
            first.meta.setdefault("example_value", None)
        return result.node

    def _substitute(self, old: fx.Node, new: fx.Node) -> None:
        new.meta["example_value"] = _example(old)
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)


def _bind(name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, if there is a form that takes them."""
    try:
        return inspect.signature(FORMS[name]).bind(*args, **kwargs).arguments
    except (KeyError, TypeError):
        return None


def _is_inexact(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def _item_of(args: list[Any], kwargs: dict[str, Any], index: int) -> tuple[list[Any], Any]:
    """The arguments of one of the calls that a `_foreach` op stands for."""

    def pick(argument: Any) -> Any:
        return argument[index] if isinstance(argument, list | tuple) else argument

    return [pick(a) for a in args], {key: pick(value) for key, value in kwargs.items()}


def make_operands(module: fx.GraphModule, options: Options) -> None:
    for graph_module in module.modules():
        if not isinstance(graph_module, fx.GraphModule):
            continue
        uses = [
            node
            for node in graph_module.graph.nodes
            if node.op in ("call_function", "call_method")
            and any(map(_is_changing_float, leaves([node.args, list(node.kwargs.values())])))
        ]
        for node in uses:
            _Rewriter(graph_module.graph).rewrite(node)
        if uses:
            graph_module.recompile()
