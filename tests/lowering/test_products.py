"""Each form of a matrix product gives eager's values, and reads narrow weights as they are."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dynaxla
from dynaxla.targets.cpu import host
from tests.helpers import check, latest_executable, on_xla, slow_except, temporary_bytes

ROWS = (1, 3, 7, 40)


def products(xs, weight):
    wide = weight.to(xs[0].dtype)
    return [F.linear(x, wide) for x in xs], [x[:, :150] @ wide for x in xs], wide @ xs[0][0]


@pytest.mark.parametrize("has_instructions", slow_except([False, True], False))
@pytest.mark.parametrize(
    "dtype, stored",
    [
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.float32, torch.int8),
        (torch.bfloat16, torch.int8),
    ],
)
def test_any_rows_with_weights_in_either_order(dtype, stored, has_instructions, monkeypatch):
    monkeypatch.setattr(host, "has_bfloat16_products", lambda: has_instructions)
    # Small integers, so that every form is exact.
    xs = [torch.randint(-2, 3, (rows, 203)).to(dtype) for rows in ROWS]
    xs[1][0, 0] = torch.nan
    weight = torch.randint(-2, 3, (150, 203)).to(stored)
    check(products, xs, weight, options={"kernels": "xla"}, rtol=0, atol=0)


def test_a_maximum_after_a_product_keeps_nan():
    x = torch.randn(128, 64)
    x[3, 3] = torch.nan
    check(lambda x: ((x.relu() @ x.T).relu(), (x @ x.T).amax(1)), x, rtol=1e-4, atol=1e-4)


def test_a_maximum_around_a_convolution_of_changing_size_keeps_nan():
    def layer(x, kernel):
        return F.conv2d(x.relu(), kernel).relu()

    fast, kernel = on_xla(layer, dynamic=True), torch.randn(32, 32, 1, 1)
    for width in (30, 31):
        x = torch.randn(1, 32, 20, width)
        x[0, 3, 3, 3] = torch.nan
        assert_close(fast(x, kernel), layer(x, kernel), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("channels, length, kernel", [(1, 4, 1), (1, 4, 4), (3, 1, 1), (4, 5, 1)])
def test_convolutions_with_axes_of_length_one(channels, length, kernel):
    for batch, filters in ((1, 1), (1, 4), (2, 1)):
        torch._dynamo.reset()
        x, weight = torch.randn(batch, channels, length), torch.randn(filters, channels, kernel)
        check(F.conv1d, x, weight, grad=True)


def test_many_tiny_matrices():
    check(torch.bmm, torch.randn(300, 4, 5), torch.randn(300, 5, 3), grad=True)


@pytest.mark.parametrize("dtype, name", [(torch.int8, "s8"), (torch.bfloat16, "bf16")])
def test_the_library_gets_narrow_factors_also_from_the_disk_cache(dtype, name, monkeypatch):
    monkeypatch.setattr(host, "has_bfloat16_products", lambda: True)
    a, b = (torch.randint(-1, 2, shape).to(dtype) for shape in [(64, 128), (128, 256)])
    for disk_hits in (0, 1):
        torch._dynamo.reset()
        fast = on_xla(
            lambda a, b: torch._int_mm(a, b) if dtype is torch.int8 else a @ b, kernels="xla"
        )
        assert torch.equal(fast(a, b).float(), a.float() @ b.float())
        assert dynaxla.stats().disk_hits == disk_hits
        text = latest_executable().hlo_modules()[0].to_string()
        operand = re.search(r" dot\(%(\S+),", text)[1]
        assert f"%{operand} = {name}[" in text and "ynn_fusion" in text


@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.int8])
def test_a_narrow_weight_is_not_widened_in_memory(stored, has_instructions, monkeypatch):
    monkeypatch.setattr(host, "has_bfloat16_products", lambda: has_instructions)

    def layers(xs, weights):
        *usual, transposed = (weight.to(torch.bfloat16) for weight in weights)
        return [F.linear(*pair) for pair in zip(xs, usual, strict=True)], xs[0] @ transposed.view(
            512, -1
        )

    weights = [torch.ones(4096, 512, dtype=stored) for _ in range(len(ROWS) + 1)]
    on_xla(layers)([torch.ones(rows, 512, dtype=torch.bfloat16) for rows in ROWS], weights)
    assert temporary_bytes() < weights[0].numel()


@pytest.mark.parametrize("has_instructions", [False, True])
def test_medium_precision_asks_for_bfloat16_where_that_is_fast(has_instructions, monkeypatch):
    monkeypatch.setattr(host, "has_bfloat16_products", lambda: has_instructions)
    x, fast = torch.randn(160, 160) / 2, on_xla(lambda x: x @ x)
    exact = fast(x)
    torch.set_float32_matmul_precision("medium")
    try:
        report = dynaxla.explain(fast, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert bool(re.search("dot_general.*bf16", report.stablehlo)) == has_instructions
    assert_close(report.result, exact, atol=0.2 * has_instructions, rtol=0)
