"""Python's arithmetic on changing numbers, and its random draws, inside a compiled function."""

import math
import operator
import random
import threading

import pytest
import torch
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch.testing import assert_close

import dynaxla
from tests.helpers import IS_OLDEST_TORCH, on_xla

ONE = torch.ones(1, dtype=torch.float64)


def check_calls(fn, *calls, **options):
    fast = on_xla(fn, **options)
    for seed, args in enumerate(calls):
        outcomes = []
        for run in (fast, fn):
            random.seed(seed)
            outcomes.append((run(*args), random.random()))
        assert_close(*outcomes, rtol=0, atol=0)


def test_arithmetic_on_a_changing_float_is_an_operand():
    def fn(x, t):
        numbers = t % 1, t % -0.7, 5 % t, t // 0.1, *divmod(t, 0.3), t + 1e16 - 1e16, t * 0.1 * 3
        return [x * number for number in numbers]

    check_calls(fn, *[(ONE, t) for t in (1.25, 2.5, -3.7, 1.0, 0.3)])
    assert dynaxla.stats().executions == 5
    # torch 2.11 specializes a float that is used only after arithmetic on it.
    assert dynaxla.stats().graphs == (5 if IS_OLDEST_TORCH else 2)


def test_floats_that_are_specialized_are_right():
    def fn(x, t):
        return [x * number for number in (math.fmod(t, 1), round(t), round(t, 1), int(t % 3))]

    check_calls(fn, *[(ONE, t) for t in (1.25, 2.5, -3.75)])


@pytest.mark.parametrize(
    "condition", [lambda t: t % 1 == 0, lambda t: t // 0.1 == 9], ids=["%", "//"]
)
def test_a_branch_on_a_changing_float(condition):
    # One branch gives no graph, so the backend is never called for it.
    check_calls(lambda x, t: x if condition(t) else -x, *[(ONE, t) for t in (1.25, 2.5, 1.0, 0.3)])


@pytest.mark.parametrize("divide", [operator.mod, operator.truediv])
def test_a_division_by_a_changing_zero_raises(divide):
    fast = on_xla(lambda x, t: x * divide(5, t), fullgraph=False)
    assert [fast(ONE, t).item() for t in (2.0, 4.0)] == [divide(5, 2), divide(5, 4)]
    with pytest.raises(Exception, match=r"(?s)ZeroDivisionError.*test_python_numbers.py"):
        fast(ONE, 0.0)


def test_arithmetic_on_a_changing_int():
    def fn(x, n):
        rounded = round(n, -1), round(n, ndigits=-2), round(n, 1), round(n / 10)
        mixed = n % 2.5, n // 0.1, (n * 1234567 + 1) * 0.5, n % 4 * 0.5
        return [x * number for number in (*rounded, *mixed, *divmod(n, 4))]

    check_calls(fn, *[(ONE, n) for n in (12, 15, 25, -15, -26, 250, 351)])
    assert (dynaxla.stats().graphs, dynaxla.stats().executions) == (2, 7)


def test_arithmetic_on_a_changing_size():
    def fn(x):
        n = len(x)
        return x * round(n, -1), x[: round(n, -1) // 2] + 1, x[: int(n // 2.5)] + n / 4 % 1

    check_calls(fn, *[(torch.ones(n),) for n in (12, 17, 15, 25)])
    assert dynaxla.stats().graphs == 2


def test_a_bundle_rounds_a_size():
    def fn(x):
        return x * round(x.shape[0], -1)

    shapes = ({0: torch.export.Dim("n", max=32)},)
    bundle = dynaxla.export(fn, (torch.ones(12),), dynamic_shapes=shapes, buckets=[32])
    assert_close(bundle(torch.ones(17)), fn(torch.ones(17)))


def test_other_backends_trace_as_if_dynaxla_were_not_there():
    kinds = torch.SymInt, torch.SymFloat, torch._dynamo.symbolic_convert.InstructionTranslator
    before, seen = [dict(vars(kind)) for kind in kinds], []

    def other(module, inputs):
        seen.append([dict(vars(kind)) for kind in kinds[:2]])
        return module

    on_xla(lambda x: x * round(len(x), -1), dynamic=True)(torch.ones(17))
    assert [dict(vars(kind)) for kind in kinds] == before
    torch.compile(lambda x: x + 1, backend=other)(ONE)
    assert seen == [before[:2]]


def test_tracing_while_another_thread_compiles_a_backward_graph():
    before, has_begun, may_end = dict(vars(torch.SymInt)), threading.Event(), threading.Event()

    def compile_backward():
        with callback_handler.install_callbacks(CallbackTrigger.LAZY_BACKWARD, "0/0"):
            has_begun.set()
            may_end.wait()

    def fn(x):
        return x * round(len(x), -1)

    (thread := threading.Thread(target=compile_backward)).start()
    has_begun.wait()
    try:
        assert_close(on_xla(fn, dynamic=True)(torch.ones(17)), fn(torch.ones(17)))
        assert dict(vars(torch.SymInt)) == before
    finally:
        may_end.set()
        thread.join()


def test_a_draw_is_a_python_number():
    def fn(x):
        real, whole = random.uniform(0, 1), random.randint(0, 2**40)
        promoted = x.sum().half() + real, x.long() * real, x.sum().int() + whole % 9
        return x + real, x * (real * 2 - 1), x + whole / 3, x + max(real, 0.3), promoted, real

    check_calls(fn, *[(ONE,)] * 3)
    assert (dynaxla.stats().graphs, dynaxla.stats().executions) == (1, 3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * [1, 2, 3][random.randint(0, 2)],
        lambda x: x * 2 if random.uniform(0, 1) < 0.5 else x * 3,
    ],
    ids=["index", "branch"],
)
def test_a_draw_whose_value_is_needed_breaks_the_graph(fn):
    check_calls(fn, *[(ONE,)] * 3, fullgraph=False)
    assert dynaxla.stats().executions == 3


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_generator_advances_with_each_call(fullgraph):
    def fn(x, generator):
        drawn = x * generator.random() + generator.randint(0, 99)
        return drawn if fullgraph else drawn + generator.sample(range(99), 1)[0]

    fast, ours, eagers = on_xla(fn, fullgraph=fullgraph), random.Random(1), random.Random(1)
    for _ in range(3):
        assert_close(fast(ONE, ours), fn(ONE, eagers), rtol=0, atol=0)
    assert ours.getstate() == eagers.getstate()
