"""Where XLA, left to itself, would give another value than eager."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import check, on_xla

EXACT = {"rtol": 0, "atol": 0}
NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("length", [4096, 70_000])
def test_long_reductions_keep_nan(length):
    x = torch.randn(2, length)
    x[0, length // 3] = NAN
    check(
        lambda x: (x.max(), x.min(), x.amax(1), x.amin(1), x.max(1), x.argmin(1), x.relu().sum(1)),
        x,
        rtol=1e-4,
        atol=0,
    )


def test_softmax_of_a_row_of_the_lowest_float():
    x = torch.randn(3, 40)
    x[1] = torch.finfo(x.dtype).min
    check(lambda x: [f(x * 0.3, -1) for f in (torch.softmax, F.log_softmax, torch.logsumexp)], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_quotient_is_correctly_rounded(dtype):
    def quotients(x, divisor):
        modes = [torch.div(x, 41, rounding_mode=mode) for mode in (None, "floor", "trunc")]
        return modes, (x / 41).floor(), (x / divisor).long(), x % 41, x / 41 / 3

    check(quotients, torch.arange(500, dtype=dtype) * 41, torch.tensor([41], dtype=dtype), **EXACT)


def test_a_product_with_a_mask_keeps_nan():
    def products(x, mask):
        return x * mask, mask.float() * x, x * (x > 0), x * mask.long(), x * mask[:, None].half()

    check(products, torch.tensor([NAN, INF, -INF, 1.0]), torch.zeros(4, dtype=torch.bool))


REWRITES = {
    "(x + c) - c": lambda x: (x + 2.0**23) - 2.0**23,
    "(c - x) + c": lambda x: (1e7 - x) + -1e7,
    "(x * c) * c": lambda x: (x * 1e20) * 1e-20,
    "through a view": lambda x: (x + 2.0**23).view(2, -1).t() - 2.0**23,
    "log(exp(x))": lambda x: x.exp().log(),
    "exp(x) * exp(y)": lambda x: x.exp() * (-x).exp(),
    "x / exp(x)": lambda x: x.exp() / (x + 1).exp(),
    "exp(x) ** c": lambda x: x.exp() ** 0.01,
    "sqrt(x * x)": lambda x: (x * x).sqrt(),
    "log(x ** y)": lambda x: (x**1.5).log(),
    "log(sqrt(x))": lambda x: x.sqrt().log(),
    "rsqrt(x) ** 2": lambda x: x.rsqrt() * x.rsqrt(),
    "x / (1 / y)": lambda x: 1e-30 / (x / 1e-20),
    "x - x": lambda x: x - x,
    "x * 0": lambda x: x * 0,
    "x == x": lambda x: x == x,
    "there and back": lambda x: (x.half().float(), x.clamp(-9, 9).nan_to_num().int().float()),
}


def test_algebra_does_not_cross_ops():
    x = torch.tensor([0.3, -2.6, 200.0, -200.0, 1e30, INF, NAN, 5.25])
    check(lambda x: {name: f(x) for name, f in REWRITES.items()}, x, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_after_each_op_but_sums_in_float32(dtype):
    x = torch.randn(300).to(dtype)
    check(lambda x: ((x + 100) - 100, (x * x + x).float()), x, **EXACT)
    ones = torch.ones(5000, dtype=dtype)
    check(lambda x: (x.sum(), x.mean(), x.cumsum(0), x.norm(), x.softmax(0)), ones, **EXACT)


def test_nan_of_either_sign_is_the_largest_value():
    x = torch.tensor([[1.0, -NAN, INF, -INF, 3.0], [0.0, 2.0, NAN, -1.0, -INF]])
    assert x[0, 1].signbit()

    def ranked(x):
        ordered = x.sort(), x.sort(descending=True), x.kthvalue(5), x.median(1), x.nanmedian(1)
        return x.topk(3), x.topk(5, largest=False), x.double().topk(2), ordered, x.cummax(1)

    check(ranked, x)


def test_sort_is_stable_and_takes_both_zeros_as_equal():
    x = torch.tensor([0.0, -0.0, 1.0, 0.0, -0.0, 1.0] * 7)
    check(
        lambda x: [t.sort(stable=True, descending=d) for t in (x, x.long()) for d in (False, True)],
        x,
    )


def test_adding_zero_makes_a_negative_zero_positive():
    def fn(x):
        sums = x + 0, torch.zeros_like(x) + x, x - -0.0, x.half() + 0, x.double() + 0, x - 0
        return [1 / total for total in sums]

    check(fn, torch.tensor([-0.0, 0.0, -2.0, NAN]))


def test_integer_powers_wrap_around():
    bases, exponents = (
        torch.tensor([[3], [-1], [1], [2], [0]]),
        torch.tensor([0, 63, 64, 65, 200, -3]),
    )
    check(lambda a, b: (a**b, a**70, 3**b, a.int() ** b.int()), bases, exponents)


def test_the_sign_of_nan_is_zero():
    check(lambda x: (x.sign(), x.sgn()), torch.tensor([NAN, -0.0, -3.0, INF]))


def test_floats_narrow_to_integers_by_wrapping():
    x = torch.tensor([300.7, -1.5, -200.0, 70_000.0])
    check(lambda x: [x.to(t) for t in (torch.uint8, torch.int8, torch.int16, torch.int64)], x)


def test_floats_beyond_every_integer_become_the_lowest():
    """As on x86; C++ leaves it undefined, so eager differs from machine to machine."""
    got = on_xla(lambda x: (x.int(), x.long()))(torch.tensor([NAN, INF, -INF, 1e30]))
    assert [t.unique().tolist() for t in got] == [[-(2**31)], [-(2**63)]]


def test_a_small_loop_may_hold_a_barrier():
    def swaps(x, others):
        def swap(k, x):
            here, there = k[None], others[k[None]]
            return k + 1, x.index_put((there,), x[here]).index_put((here,), x[there])

        return torch.while_loop(lambda k, x: k < 3, swap, (torch.tensor(0), x))[1]

    got = on_xla(swaps)(torch.arange(5.0), torch.tensor([3, 1, 4]))
    assert got.tolist() == [3, 1, 4, 0, 2]


def test_a_fill_value_that_overflows_raises_as_in_eager():
    fill = on_xla(lambda x: x.masked_fill(x > 0, -1e9), fallback="allow")
    with pytest.raises(RuntimeError, match="without overflow"):
        fill(torch.ones(3, dtype=torch.float16))


def test_extremes_along_a_major_axis():
    x = torch.randn(3, 83, 70)
    x[1, 82, 5] = x[2, 0, 6] = torch.nan
    check(
        lambda x: (x.amax(1), x.min(1), x.argmax(1), x.long().amin((0, 1))),
        x.nan_to_num(),
        rtol=0,
        atol=0,
    )
    check(lambda x: (x.amax(1), x.min(1)), x, rtol=0, atol=0)
