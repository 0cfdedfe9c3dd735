"""Keep apart the axes that torch flattens for a linear layer.

``[length, batch, features]`` becomes a matrix, whose rows cannot be split by batch, so the
partitioner would gather them. The product, and what follows it, works on all the axes instead.
"""

import dataclasses
import math
from collections.abc import Sequence

from dynaxla.hlo.attributes import Attributes
from dynaxla.hlo.graph import Block, Instruction, Value

_ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "negate"),
    *("convert", "reduce_precision", "compare", "select"),
)


def _is_matrix(x: Value) -> bool:
    return x.ndim == 2


def _axes_of_rows(source: Value, matrix: Value) -> tuple[int, ...]:
    """The leading axes of `source` that became the rows, if whole axes did."""
    prefixes = (source.extent[:count] for count in range(source.ndim))
    return next((axes for axes in prefixes if math.prod(axes) == matrix.extent[0]), ())


def keep_leading_axes(main: Block) -> None:
    ops, main.ops = main.ops, []
    unflattened: dict[Instruction, Value] = {}

    def add(
        name: str, operands: list[Value], rows: Sequence[int], like: Value, attributes: Attributes
    ) -> Value:
        """An op with the columns and the dtype of `like`."""
        new = Instruction(name, operands, attributes, location=like.op.location)
        new.results = [Value(new, 0, (*rows, like.extent[-1]), like.dtype)]
        main.ops.append(new)
        return new.results[0]

    def widened(op: Instruction, lead: Value) -> Value | None:
        result, rows = op.results[0], lead.extent[:-1]
        if op.name == "dot_general" and op.operands[0].op in unflattened:
            numbers = op.attributes["dot_dimension_numbers"]
            if numbers.lhs_contracting_dimensions != (1,) or not _is_matrix(result):
                return None
            numbers = dataclasses.replace(numbers, lhs_contracting_dimensions=(lead.ndim - 1,))
            attributes = {**op.attributes, "dot_dimension_numbers": numbers}
            return add(op.name, [lead, op.operands[1]], rows, result, attributes)
        if op.name not in _ELEMENTWISE or not all(map(_is_matrix, op.operands)):
            return None
        operands = [add("reshape", [unflattened.get(x.op, x)], rows, x, {}) for x in op.operands]
        return add(op.name, operands, rows, result, op.attributes)

    for op in ops:
        lead = next((unflattened[x.op] for x in op.operands if x.op in unflattened), None)
        if op.name == "reshape":
            op.operands = [source := op.operands[0] if lead is None else lead]
            [result] = op.results
            if _is_matrix(result) and len(rows := _axes_of_rows(source, result)) > 1:
                unflattened[op] = add("reshape", [source], rows, result, {})
        elif lead is not None and (wide := widened(op, lead)) is not None:
            op.name, op.operands, op.attributes = "reshape", [wide], {}
            unflattened[op] = wide
        main.ops.append(op)
