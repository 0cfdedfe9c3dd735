"""These need a GPU and the `cuda` extra. The CUDA path is untested until they have passed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynaxla
from tests.helpers import assert_same, check, on_xla, value_and_grads

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def randn(*shape):
    return torch.randn(shape, device="cuda")


def test_forward_and_backward_stay_on_the_gpu():
    check(lambda x, w: (x @ w).softmax(-1).T, randn(5, 8), randn(8, 8), grad=True)


def test_a_model_follows_its_device():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    reference, compiled = copy.deepcopy(model), on_xla(model)
    for device in ("cpu", "cuda", "cpu"):
        x = torch.randn(3, 8, device=device)
        assert_same(compiled.to(device)(x), reference.to(device)(x))
    assert dynaxla.stats().executions == 3


def test_cpu_scalars_unaligned_views_and_padded_sizes():
    def fn(x, scale):
        return (x * scale).cumsum(0)

    compiled = on_xla(fn, dynamic=True)
    for length in (5, 9, 11):
        x, scale = randn(length + 1)[1:], torch.tensor(2.0)
        assert_same(compiled(x, scale), fn(x, scale))


def test_a_bad_index_raises():
    with pytest.raises(IndexError):
        on_xla(lambda x, i: x[i])(randn(3), torch.tensor([3], device="cuda"))
    assert randn(2).isfinite().all()


def test_xla_waits_for_torchs_stream():
    compiled, x = on_xla(lambda x: x + 1), torch.zeros(1024, device="cuda")
    compiled(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 6):
            torch.cuda._sleep(50_000_000)
            assert compiled(x.fill_(value)).eq(value + 1).all()


def test_most_of_the_memory_is_left_to_torch():
    before, total = torch.cuda.mem_get_info()
    on_xla(torch.sin)(randn(8))
    assert torch.cuda.mem_get_info()[0] > max(before - total // 10, total // 2)


def test_float32_is_whole_unless_torch_allows_tf32():
    assert torch.get_float32_matmul_precision() == "highest"
    a, b = randn(256, 256), randn(256, 256)
    assert (on_xla(torch.mm)(a, b) - a.double() @ b.double()).abs().max() < 1e-3


@pytest.mark.parametrize("causal", [False, True])
def test_cudnns_attention_with_padded_lengths(causal):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    fast = on_xla(fn)
    for length in (64, 37):
        args = randn(3, 2, 4, length, 64).bfloat16()
        got, want = (value_and_grads(f, *args) for f in (fast, fn))
        torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def test_a_result_outlives_a_side_stream_that_reads_it():
    compiled, side = on_xla(lambda x: x + 1), torch.cuda.Stream()
    result = compiled(torch.zeros(1024, device="cuda"))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        total = result.sum()
    result.record_stream(side)
    del result
    compiled(torch.ones(1024, device="cuda"))
    side.synchronize()
    assert total == 1024
