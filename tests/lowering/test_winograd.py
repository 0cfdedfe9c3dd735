"""3x3 convolutions on many channels, which max-autotune may compute by Winograd's transform."""

import math

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla.targets.cpu import winograd
from tests.helpers import assert_same, check, on_xla, slow_except, temporary_bytes


@pytest.fixture(autouse=True)
def winograd_wins(monkeypatch):
    def choose(problem, forms, *operands):
        return forms.get("winograd", next(iter(forms.values())))(*operands)

    monkeypatch.setattr("dynaxla.lowering.tuning.is_measuring", lambda: True)
    monkeypatch.setattr("dynaxla.lowering.tuning.choose", choose)


def operands(batch=2, height=18, width=20, channels=64, outputs=64):
    return torch.randn(batch, channels, height, width), torch.randn(outputs, channels, 3, 3) / 24


def same_size(x, weight):
    return F.conv2d(x, weight, padding=1)


def test_it_takes_sixteen_products_for_four_outputs():
    text = dynaxla.explain(same_size, *operands()).stablehlo
    assert "(tensor<16x180x64xf32>, tensor<16x64x64xf32>)" in text


@pytest.mark.parametrize(
    ("height", "width", "padding"),
    slow_except([(18, 20, 1), (21, 19, 0), (17, 18, (2, 0)), (16, 17, (3, 4))], (16, 17, (3, 4))),
)
def test_values_and_gradients(height, width, padding):
    x, weight = operands(2, height, width, 64, 72)
    check(lambda x, w: F.conv2d(x, w, padding=padding), x, weight, grad=True, rtol=1e-4, atol=2e-4)


def test_it_rounds_about_as_eager_does():
    """With AVX-512, eager's own error differs 3.5 times between its two memory formats."""
    x, weight = operands(channels=256)
    x = x.relu()
    exact = same_size(x.double(), weight.double())
    formats = x, x.contiguous(memory_format=torch.channels_last)
    ours, eagers = (
        max((f(each, weight) - exact).norm() for each in formats)
        for f in (on_xla(same_size), same_size)
    )
    assert ours < 2 * eagers


def test_small_integers_are_exact():
    x, weight = (torch.randint(-9, 9, t.shape).float() for t in operands())
    check(same_size, x, weight, rtol=0, atol=0)


def test_infinities_and_large_values_stay_where_eager_has_them():
    fast = on_xla(same_size)
    for position, value in [(0, math.inf), (0, math.nan), (0, 3e38), (1, -math.inf), (0, 1e12)]:
        inputs = [t.abs() for t in operands()]
        inputs[position][1, 3, 1, 1:3] = value
        inputs[0] = inputs[0] if position == 0 else inputs[0] + 1
        got, want = fast(*inputs), same_size(*inputs)
        # Whether the zeros of the padding meet an infinite weight is up to the kernel.
        assert_same(got[..., 1:-1, 1:-1], want[..., 1:-1, 1:-1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("batch", "height"), slow_except([(12, 16), (1, 200), (2, 94)], (2, 94)))
def test_a_large_one_runs_in_parts(batch, height, monkeypatch):
    monkeypatch.setattr(winograd, "_BYTES_AT_ONCE", 2**20)
    x, weight = operands(batch, height)
    check(same_size, x, weight, rtol=1e-4, atol=1e-5)
    assert temporary_bytes() < 5 * x.nbytes + 2**20


def test_a_changing_batch_gives_each_image_the_same_bits():
    fast, (x, weight) = on_xla(same_size, buckets=[8]), operands(7)
    torch._dynamo.mark_dynamic(x, 0)
    whole = fast(x, weight)
    assert_same(whole, same_size(x, weight), rtol=1e-4, atol=1e-5)
    assert torch.equal(fast(x[:3].clone(), weight), whole[:3])
