"""Branches, loops, barriers, and the checks that become errors after a run."""

from collections.abc import Callable, Sequence

from dynaxla.hlo import dtypes, padding, static
from dynaxla.hlo.elementwise import eq, where
from dynaxla.hlo.graph import Check, Value, builder, emit_many, region
from dynaxla.hlo.reductions import reduce_min


def failure_so_far() -> Value:
    failure = builder().failure
    return static.constant(0, dtypes.i32) if failure is None else failure


def check(holds: Value, message: str, error: type[Exception] = RuntimeError) -> None:
    """Have the call raise `error` unless `holds` is true everywhere but in the padding."""
    current = builder()
    current.checks.append(Check(error.__name__, message, current.location))
    if current.block is current.main:
        current.conditions.append(holds)
    so_far = failure_so_far()
    first = eq(so_far, 0) & ~reduce_min(holds, range(holds.ndim))
    current.failure = where(first, len(current.checks), so_far)


def with_failure(start: Value, body: Callable[[], Sequence[Value]]) -> list[Value]:
    """Run `body` inside a region, and add the state of the checks to its results."""
    current = builder()
    outer, current.failure = current.failure, start
    try:
        return [*body(), failure_so_far()]
    finally:
        current.failure = outer


def _keep_failure(results: list[Value], checks_before: int) -> list[Value]:
    if len(builder().checks) > checks_before:
        builder().failure = results[-1]
    return results[:-1]


def _aligned(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    return [padding.align(value, model.shape) for value, model in zip(values, like, strict=True)]


def branch(
    condition: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]],
) -> list[Value]:
    """Run only one of two closures, whose results have the same types."""
    start, checks = failure_so_far(), len(builder().checks)
    first = region([], lambda: with_failure(start, if_true))
    second = region([], lambda: _aligned(with_failure(start, if_false), first.results))
    types = [(value.shape, value.dtype) for value in first.results]
    return _keep_failure(emit_many("if", [condition], types, regions=[first, second]), checks)


def loop(
    state: Sequence[Value],
    proceed: Callable[..., Value],
    step: Callable[..., Sequence[Value]],
) -> list[Value]:
    """Apply `step` to the state while `proceed` holds and no check has failed."""
    checks = len(builder().checks)

    def tested(values: Sequence[Value]) -> list[Value]:
        # The test runs at the end of the body, where its own checks can be carried along.
        return [*values, proceed(*values)]

    def body(*carried: Value) -> list[Value]:
        return with_failure(carried[-1], lambda: tested(_aligned(step(*carried[:-2]), state)))

    start = with_failure(failure_so_far(), lambda: tested(state))
    types = [(value.shape, value.dtype) for value in start]
    condition = region(types, lambda *carried: carried[-2] & eq(carried[-1], 0))
    results = emit_many("while", start, types, regions=[condition, region(types, body)])
    return _keep_failure(results, checks)[:-1]


def barrier(*values: Value) -> list[Value]:
    """The same values, which XLA's simplifier cannot see through."""
    return emit_many("optimization_barrier", values, [(v.shape, v.dtype) for v in values])
