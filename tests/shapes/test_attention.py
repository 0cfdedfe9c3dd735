import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same, check, on_xla, slow_except, value_and_grads

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setenv("DYNAXLA_KERNELS", "xla")
    monkeypatch.setattr("dynaxla.targets.cpu.rules.attention._SCORES_PER_BLOCK", 1)
    monkeypatch.setattr("dynaxla.targets.cpu.rules.attention._FEWEST_QUERIES", 2)


def inputs(queries, keys, key_heads=2):
    return torch.randn(2, 4, queries, 8), *torch.randn(2, 2, key_heads, keys, 8)


@pytest.mark.parametrize(("queries", "keys"), slow_except([(21, 21), (9, 14), (14, 9)], (9, 14)))
@pytest.mark.parametrize("causal", slow_except([False, True], False))
def test_blocks_of_queries_with_grouped_heads(queries, keys, causal, small_blocks):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    check(fn, *inputs(queries, keys), grad=True, **CLOSE)


@pytest.mark.parametrize(
    "shape", slow_except([[9, 7], [2, 1, 1, 7], [1, 4, 9, 1], [2, 4, 9, 7]], [2, 1, 1, 7])
)
def test_blocks_with_a_mask_that_broadcasts(shape, small_blocks):
    mask = torch.randn(shape)

    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check(fn, *inputs(9, 7), grad=True, **CLOSE)


@pytest.mark.parametrize("causal", slow_except([False, True], False))
def test_blocks_of_padded_queries(causal, small_blocks):
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, None if causal else keep, is_causal=causal)

    fast = on_xla(fn, buckets=[20], dynamic=True)
    for length in (11, 3, 19):
        args = *inputs(length, length, 4), torch.rand(length, length) < 0.8
        assert_same(value_and_grads(fast, *args)[0], fn(*args), **CLOSE)
        torch.testing.assert_close(
            value_and_grads(fast, *args), value_and_grads(fn, *args), **CLOSE
        )


@pytest.mark.parametrize("hidden", [float("-inf"), torch.finfo(torch.float32).min])
def test_row_that_is_masked_throughout(hidden):
    mask = torch.zeros(5, 6)
    mask[1], mask[3, 2:] = hidden, hidden
    fn = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)  # noqa: E731
    check(fn, *inputs(5, 6, 4), grad=True, **CLOSE)
