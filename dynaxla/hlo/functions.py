"""Private functions beside ``@main``, and calls to them."""

from collections.abc import Callable, Iterator, Sequence

from dynaxla.hlo import dtypes, padding
from dynaxla.hlo.control import failure_so_far, with_failure
from dynaxla.hlo.graph import Block, Function, Instruction, Type, Value, builder, emit_many, region


def _blocks(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        for inner in op.regions:
            yield from _blocks(inner)


def _close(body: Block) -> list[Value]:
    """Make an argument of each value that `body` takes from outside, and return those values."""
    blocks = list(_blocks(body))
    own = {op for block in blocks for op in (*block.ops, *(v.op for v in block.arguments))}
    arguments: dict[tuple[Instruction, int], Value] = {}
    captured: list[Value] = []

    def inside(value: Value) -> Value:
        if value.op in own:
            return value
        if (key := (value.op, value.index)) not in arguments:
            arguments[key] = body.add_argument(value.shape, value.dtype)
            captured.append(value)
        return arguments[key].labelled(value.shape)

    for block in blocks:
        block.results = list(map(inside, block.results))
        for op in block.ops:
            op.operands = list(map(inside, op.operands))
    return captured


def _call(callee: Function, operands: Sequence[Value], results: Sequence[Type]) -> list[Value]:
    return emit_many("func.call", operands, results, {"callee": callee})


def function(
    types: Sequence[Type], body: Callable[..., Sequence[Value]]
) -> Callable[..., list[Value]]:
    """Trace `body` once, and return what calls it. It may use padded sizes, and make checks."""
    current = builder()
    checks = len(current.checks)
    block = region(
        [*types, ((), dtypes.i32)],
        lambda *given: with_failure(given[-1], lambda: body(*given[:-1])),
    )
    checked = len(current.checks) > checks
    if not checked:
        block.arguments.pop()
        block.results = block.results[:-1]
    captured = _close(block)
    callee = Function(f"function_{next(current.function_numbers)}", block)
    results = [(value.shape, value.dtype) for value in block.results]

    def call(*given: Value) -> list[Value]:
        operands = [padding.align(x, shape) for x, (shape, _) in zip(given, types, strict=True)]
        if not checked:
            return _call(callee, [*operands, *captured], results)
        *values, current.failure = _call(callee, [*operands, failure_so_far(), *captured], results)
        return values

    return call


def call_foreign(
    name: str,
    text: str,
    operands: Sequence[Value],
    results: Sequence[Type],
    kernels: Sequence[str] = (),
) -> list[Value]:
    """Call a function from elsewhere, which knows nothing of padding.

    `text` defines it and all that it calls, as private functions whose names are unique to it.
    `kernels` are the targets of its custom calls.
    """
    exact = [x.labelled([int(dim) for dim in x.shape]) for x in operands]
    return _call(Function(name, text, tuple(kernels)), exact, results)
