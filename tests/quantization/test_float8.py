import pytest
import torch
import torch.nn.functional as F

import dynaxla
from tests.helpers import fails_on_oldest_torch, on_xla

FLOAT8 = [
    getattr(torch, f"float8_{name}")
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]


def assert_equal(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=0, equal_nan=True)


def test_casts_round_and_overflow_as_in_eager():
    ties = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).float()
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    codes = torch.arange(256).to(torch.uint8)

    def casts(x, codes):
        results = [x.to(dtype) for dtype in FLOAT8]
        others = (torch.float32, torch.bfloat16, torch.bool, torch.float8_e4m3fn)
        return results + [codes.view(dtype).to(other) for dtype in FLOAT8 for other in others]

    assert_equal(on_xla(casts)(x, codes), casts(x, codes))
    assert dynaxla.stats().executions == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_float8_tensors_enter_move_and_leave(dynamic):
    def move(x, rows, cache):
        cache[1:3] = x[:2]
        chosen = torch.where(x.float() > 0, x, torch.full_like(x, 2))
        moved = [x.t().contiguous(), x[rows], F.embedding(rows, x), x.flip(0), F.pad(x, (1, 1))]
        return *moved, torch.cat([chosen, torch.zeros_like(x)]), x.index_put((rows,), x[:2]), cache

    x, rows = torch.randn(5, 8).to(torch.float8_e4m3fn), torch.tensor([4, 0])
    fast = on_xla(move, dynamic=dynamic, buckets=[11], verify=not dynamic)
    assert_equal(fast(x, rows, x.clone()), move(x, rows, x.clone()))
    assert dynaxla.stats().executions


def test_arithmetic_that_eager_lacks_raises():
    x = torch.ones(4).to(torch.float8_e5m2)
    with pytest.raises(NotImplementedError, match="Float8_e5m2"):
        torch.compile(lambda x: x + x, backend="dynaxla")(x)


@fails_on_oldest_torch("cannot trace `scaled_mm`")
def test_scaled_products():
    def products(a, b, one, by_row, by_column, bias):
        tensor, row = F.ScalingType.TensorWise, F.ScalingType.RowWise
        mixed = b.float().to(torch.float8_e5m2)
        wide = [
            torch._scaled_mm(a, b, one, one * 3, out_dtype=torch.float32),
            torch._scaled_mm(a, mixed, one, one, bias, one, out_dtype=torch.bfloat16),
            torch._scaled_mm(a, b, by_row, by_column, bias, out_dtype=torch.float32),
            F.scaled_mm(a, b, one, tensor, one, tensor, bias=bias),
            F.scaled_mm(a, b, by_row, row, by_column, row),
        ]
        return wide, [torch._scaled_mm(a, b, one, one, scale_result=one, out_dtype=a.dtype)]

    a, b = (torch.randint(-8, 8, (n, 32)).to(torch.float8_e4m3fn) for n in (5, 16))
    args = a, b.t(), torch.tensor(0.5), torch.rand(5, 1), torch.rand(1, 16), torch.randn(16)
    got, want = on_xla(products)(*args), products(*args)
    torch.testing.assert_close(got[0], want[0])
    assert_equal(got[1], want[1])
    assert dynaxla.stats().executions == 1
