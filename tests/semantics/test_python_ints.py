"""An int that changes between calls is still Python's: unbounded, and checked as in eager."""

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from tests.helpers import assert_same, fails_on_oldest_torch, on_xla, value_and_grads

X = torch.arange(1.0, 5.0, dtype=torch.float64)
MULTIPLIER = 6364136223846793005


def counts():
    stats = dynaxla.stats()
    return stats.graphs, stats.xla_compiles, stats.executions, stats.fallback_ops


def agrees(compiled, fn, *args):
    """Whether eager accepts the call; either way `compiled` does the same."""
    try:
        want = fn(*args)
    except Exception as error:
        with pytest.raises(type(error)):
            compiled(*args)
        return False
    assert_same(compiled(*args), want, rtol=0, atol=0)
    return True


def test_arithmetic_does_not_wrap():
    def mix(x, n):
        hashed = (n * MULTIPLIER + 1) % 2**64
        numbers = hashed % 1000, hashed >> 40, n % -3, (n * n) // -(n * n + 1), max(n**3, 4) % 9
        picked = x[(n * n) % 4] + x.roll(hashed % 3) + x.new_ones(hashed % 5 + 2).sum()
        return picked, *(x + number for number in numbers)

    compiled, ints = on_xla(mix, dynamic=True), [3, 12345, -7, 0, 2**40, 2**63, -(2**70)]
    assert all(agrees(compiled, mix, X, n) for n in ints)
    assert counts() == (1, 2, len(ints), {})  # The length of the ones is padded once it changes.


def test_a_hash_of_a_size_or_an_item_does_not_wrap_in_training():
    def scale(x, step):
        return x.sin() * ((x.shape[0] * MULTIPLIER) % 7 + (step.item() * MULTIPLIER) % 11)

    compiled = on_xla(scale, dynamic=True)
    for length in (4, 5, 9):
        args = torch.randn(length), torch.tensor(length + 2)
        torch.testing.assert_close(value_and_grads(compiled, *args), value_and_grads(scale, *args))
    assert dynaxla.stats().executions == 6


def test_arithmetic_on_sizes_stays_in_xla():
    def normalize(x):
        n, m = x.shape
        return x[: n // 2] / (n * m // 3) + n % m - (n + 7) // m

    compiled = on_xla(normalize, dynamic=True)
    for x in (torch.randn(9, 4), torch.randn(11, 5)):
        report = dynaxla.explain(compiled, x)
        torch.testing.assert_close(report.result, normalize(x))
    assert len(report.segments) == 1 and "stablehlo.remainder" in report.stablehlo


def test_a_bundle_that_would_wrap_is_refused():
    class Hash(torch.nn.Module):
        def forward(self, x):
            return x + (x.shape[0] * MULTIPLIER) % 7

    with pytest.raises(dynaxla.DynaxlaError, match="does not fit in int64"):
        dynaxla.export(Hash(), (X,), dynamic_shapes=({0: torch.export.Dim("n", max=8)},))


@fails_on_oldest_torch("cannot trace a shift by a changing int")
def test_division_by_zero_and_negative_shifts_raise():
    def divide(x, n):
        return x * (10 // n) + 10 % (n - 1) + 10 // (x.shape[0] - n) + (1 << (n + 9)) % 5

    compiled = on_xla(divide, dynamic=True)
    accepted = [agrees(compiled, divide, X, n) for n in (3, -3, 0, 1, 4, -10, 70)]
    assert accepted == [True, True, False, False, False, False, True]
    assert counts() == (1, 1, 3, {})


def test_an_operand_beyond_int64_is_left_to_eager():
    def add(x, n):
        return x + n * 4, x + (n ^ 5)

    compiled = on_xla(add, dynamic=True)
    accepted = [agrees(compiled, add, X, n) for n in (3, 2**60, 2**61, 2**62, -(2**62), 7)]
    assert accepted == [True, True, True, False, False, True]
    assert counts() == (1, 1, 3, {"aten.add.Tensor": 2})


def checked_scalars(x, a, b, c, d, e):
    fills = torch.full_like(x, a), x.masked_fill(x > 2, b)
    return *fills, x.clamp(min=c), F.threshold(x, 2, d), x.clone().fill_(e)


@pytest.mark.parametrize(
    ("dtype", "fitting", "overflowing"),
    [(torch.int8, 100, 200), (torch.float16, 65504.0, -1e9)],
)
def test_a_changing_scalar_that_overflows_its_dtype_raises(dtype, fitting, overflowing):
    compiled, x = on_xla(checked_scalars, dynamic=True), X.to(dtype)
    small = [type(fitting)(n) for n in (5, 6, 7, 8, 9)]
    assert agrees(compiled, checked_scalars, x, *small)
    for position in range(len(small)):
        for number in (fitting, overflowing):
            numbers = [number if i == position else n for i, n in enumerate(small)]
            assert agrees(compiled, checked_scalars, x, *numbers) == (number == fitting)
    assert counts()[:2] == (1, 1) and not dynaxla.stats().fallback_ops


@fails_on_oldest_torch("traces a second graph for these ints")
def test_operands_wrap_but_exponents_and_factors_are_checked():
    def combine(x, n, exponent, alpha):
        return x + n, x < n, x << n, x**exponent, x.add(x, alpha=alpha)

    compiled, x = on_xla(combine, dynamic=True), X.to(torch.int8)
    calls = [(5, 2, 3), (300, 0, -128), (-1, 3, 127), (5, -2, 3), (5, 2, 128)]
    assert [agrees(compiled, combine, x, *c) for c in calls] == [True, True, True, False, False]
    assert counts() == (1, 1, 3, {})


@pytest.mark.parametrize("fn", [lambda x: x.half().clamp(max=1e9), lambda x: x.add(x, alpha=200)])
def test_a_constant_that_overflows_its_dtype_raises(fn):
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.compile(fn, backend="dynaxla", fullgraph=True)(X.to(torch.int8))
    assert dynaxla.stats().graphs == 1
