"""A Plan as text, for people to read."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import Graph, Node, Place, Plan, Segment, TensorType, Var


def type_text(type_: TensorType | type | None) -> str:
    """Such as ``float32[s0, 8]``. Strides and offset appear only where they are unusual."""
    if not isinstance(type_, TensorType):
        return type_.__name__ if type_ else "object"
    text = str(type_.dtype).removeprefix("torch.") + str(list(type_.shape))
    if type_.strides and not layout.is_dense(type_.shape, type_.strides, equal=sizes.same):
        text += f" strides {list(type_.strides)}"
    if not sizes.same(type_.offset, 0):
        text += f" offset {type_.offset}"
    return text


def _declared(variables: Sequence[Var]) -> str:
    return ", ".join(f"{var}: {type_text(var.type)}" for var in variables)


def _argument(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_argument, value))}]"
    if isinstance(value, torch.Tensor):
        return f"<tensor {list(value.shape)}>"
    return "<body>" if isinstance(value, Graph) else repr(value)


def _node(node: Node, indent: str) -> Iterator[str]:
    keywords = [f"{name}={_argument(value)}" for name, value in node.kwargs.items()]
    line = f"{node.op.name}({', '.join([*map(_argument, node.args), *keywords])})"
    line = f"{_declared(node.results)} = {line}" if node.results else line
    line += f" seed {node.seed}" if node.seed else ""
    line += f" after {_argument(node.after)}" if node.after else ""
    place = node.place.value if node.place and node.place is not Place.XLA else ""
    where = os.path.basename(node.source.partition(": ")[0])
    notes = "; ".join(filter(None, (place, node.reason, where)))
    yield f"{indent}{line}  # {notes}" if notes else indent + line
    for body in node.subgraphs():
        yield f"{indent}  body({_declared(body.inputs)}):"
        for inner in body.nodes:
            yield from _node(inner, indent + "    ")
        yield f"{indent}    return {_argument(body.outputs)}"


def _segment(segment: Segment) -> Iterator[str]:
    signature = f"{_argument(segment.inputs)} -> {_argument(segment.outputs)}"
    yield f"  segment {segment.name} on {segment.device}: {signature}"
    for name, reason in segment.exact.items():
        yield f"    # {name} is exact: {reason}"
    for node in segment.nodes:
        yield from _node(node, "    ")


def plan_text(plan: Plan) -> str:
    """Its steps once it has been partitioned, and until then its graph."""
    lines = [f"plan {plan.name}:"]
    for kind, variables in (("input", plan.graph.inputs), ("constant", plan.constants)):
        for var in variables:
            lines.append(f"  {kind} {_declared([var])}" + (f"  # {var.name}" if var.name else ""))
    for name, info in plan.symbols.items():
        lines.append(
            f"  symbol {name} = {info.var} in [{info.lower}, {info.upper}]  # {info.origin}"
        )
    for step in plan.steps or plan.graph.nodes:
        lines.extend(_segment(step) if isinstance(step, Segment) else _node(step, "  "))
    return "\n".join([*lines, f"  return {_argument(plan.graph.outputs)}"])
