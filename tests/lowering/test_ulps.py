"""The worst error of each elementary function over its whole range, in units of the last place."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import check, on_xla

# The most by which each may differ from eager, in float32 and in float64.
ULPS = {
    torch.exp: (5, 2),
    torch.exp2: (2, 2),
    torch.expm1: (5, 4),
    torch.log: (2, 2),
    torch.log2: (3, 2),
    torch.log10: (3, 3),
    torch.log1p: (3, 2),
    torch.sqrt: (1, 1),
    torch.rsqrt: (3, 1),
    torch.reciprocal: (0, 0),
    torch.sin: (2, 3),
    torch.cos: (2, 3),
    torch.tan: (2, 5),
    torch.asin: (3, 3),
    torch.acos: (3, 3),
    torch.atan: (3, 2),
    torch.sinh: (4, 4),
    torch.cosh: (4, 4),
    torch.tanh: (2, 4),
    torch.asinh: (3, 3),
    torch.acosh: (4, 4),
    torch.atanh: (4, 3),
    torch.erf: (2, 2),
    torch.erfc: (2, 6),
    torch.erfinv: (1, 6),
    torch.special.ndtri: (5, 8),
    torch.sigmoid: (3, 4),
    torch.logit: (2, 2),
    F.silu: (4, 4),
    F.softplus: (4, 4),
    F.logsigmoid: (4, 4),
    F.elu: (5, 4),
}
ULPS_OF_PAIRS = {torch.pow: (2, 2), torch.atan2: (3, 2), torch.hypot: (2, 2)}


def whole_range(dtype, count=4000):
    """Every binade, and more points where forms change, cancel, saturate or overflow."""
    info = torch.finfo(dtype)
    overflow = math.log(info.max)

    def between(low, high):
        return torch.empty(count, dtype=torch.float64).uniform_(low, high)

    parts = [between(0, end) for end in (1, 4, 10, 30, overflow)]
    parts += [between(math.log(info.tiny), overflow).exp(), between(-12, 12).exp()]
    parts += [1 + between(-37, 0).exp(), 1 - between(-37, 0).exp()]
    parts += [between(overflow - 1, overflow + 1), between(0, 1e4).round() * (math.pi / 2)]
    lowest, normal = math.log(info.tiny * info.eps) - 1, math.log(info.tiny)
    parts += [between(lowest, normal), between(lowest, normal).exp()]
    edges = [0, 1, info.tiny * info.eps, info.tiny, info.max, math.inf, math.nan]
    x = torch.cat([*parts, torch.tensor(edges, dtype=torch.float64)]).to(dtype)
    return torch.cat([x, -x])


def worst_ulps(got, want):
    info = torch.finfo(want.dtype)
    spacing = (
        torch.frexp(want.abs().clamp(min=info.tiny)).exponent.double().sub(1).exp2() * info.eps
    )
    error = ((got.double() - want.double()).abs() / spacing).nan_to_num(math.inf)
    is_equal = (got == want) & (got.signbit() == want.signbit()) | got.isnan() & want.isnan()
    return error.masked_fill(is_equal, 0).max().item()


def reference(function, x):
    """Eager's vector kernels for these two overflow early; its scalar ones do not."""
    if function in (torch.sinh, torch.cosh):
        half = function(x / 2).abs()
        late = function(x.sign()).sign() * (x.abs() / 2).exp() * half
        return torch.where(function(x).isinf(), late, function(x))
    return function(x)


@pytest.mark.parametrize(("column", "dtype"), [(0, torch.float32), (1, torch.float64)])
def test_each_function_is_within_a_few_ulps_of_eager(column, dtype):
    x = whole_range(dtype)
    y = x[torch.randperm(len(x))]
    results = on_xla(lambda x, y: [f(x) for f in ULPS] + [f(x, y) for f in ULPS_OF_PAIRS])(x, y)
    wanted = [reference(f, x) for f in ULPS] + [f(x, y) for f in ULPS_OF_PAIRS]
    rows = zip((ULPS | ULPS_OF_PAIRS).items(), map(worst_ulps, results, wanted), strict=True)
    assert {f.__name__: worst for (f, most), worst in rows if worst > most[column]} == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saturation_and_exact_values(dtype):
    def limits(x, twos, tens):
        return x.tanh() == 1, x.erf() == 1, x.sigmoid() == 1, twos.log2(), tens.log10()

    twos = torch.tensor([2.0**k for k in range(-126, 128)], dtype=dtype)
    tens = torch.tensor([10.0**k for k in range(-37, 39)], dtype=dtype)
    check(limits, torch.arange(0, 40, 1 / 16, dtype=dtype), twos, tens, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [100, 5000])
def test_a_reciprocal_root_is_the_quotient_of_one_and_the_root(dtype, count):
    x = torch.randn(count, dtype=dtype).exp()
    want = 1 / torch.from_numpy(np.sqrt(x.numpy()))
    assert all(torch.equal(got, want) for got in on_xla(lambda x: (x.rsqrt(), x**-0.5))(x))


def test_lgamma_keeps_its_digits_near_its_zeros():
    x = whole_range(torch.float64).abs().clamp(max=1e300)
    x = torch.cat([x, x + 1, -x[x < 2], -x[x > 20]])
    check(torch.lgamma, x, rtol=2e-14, atol=0)


def test_gelu_is_within_a_few_ulps_of_its_operand():
    """Eager's own sum with 1 cancels in the negative tail, so no more can be asked there."""
    x = torch.linspace(-12, 12, 20_001)
    for got, form in zip(
        on_xla(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")))(x),
        ("none", "tanh"),
        strict=True,
    ):
        error = (got - F.gelu(x.double(), approximate=form)).abs()
        assert (error <= 3 * torch.finfo(x.dtype).eps * x.abs()).all()


def test_an_angle_has_one_sine_however_large_the_others_are():
    def waves(x):
        return torch.stack([x.sin(), x.cos(), x.tan()])

    fast, x = on_xla(waves), torch.randn(5000) * 1000
    with_a_huge_one = torch.cat([x[:-1], torch.tensor([1e30])])
    assert torch.equal(fast(x)[:, :-1], fast(with_a_huge_one)[:, :-1])
    assert worst_ulps(fast(x), waves(x)) <= 2
