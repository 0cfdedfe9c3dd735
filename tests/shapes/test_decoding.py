"""A step of decoding copies its KV cache no more than the program itself asks for."""

import pytest
import torch
import torch.nn.functional as F

from dynaxla.devices import transfer
from tests.helpers import assert_same, on_xla, temporary_bytes


def attend(query, keys, values, mask=None):
    def repeated(x):
        batch, heads, length, width = x.shape
        return (
            x[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, -1, length, width)
        )

    return F.scaled_dot_product_attention(query, repeated(keys), repeated(values), mask)


def step_growing(query, row, keys, values):
    keys, values = torch.cat([keys, row], 2), torch.cat([values, row * 2], 2)
    return attend(query, keys, values), keys, values


@pytest.mark.parametrize(
    "dtype, tolerance",
    [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 2e-2, marks=pytest.mark.slow)],
)
def test_a_growing_cache_is_read_where_the_last_step_left_it(dtype, tolerance, monkeypatch):
    fast, copies, allocate = on_xla(step_growing, buckets=[512, 1024]), [], transfer.allocate_padded
    monkeypatch.setattr(
        transfer, "allocate_padded", lambda *a, **k: copies.append(1) or allocate(*a, **k)
    )
    cache = [torch.randn(2, 2, 506, 64, dtype=dtype) for _ in range(2)]
    for _ in range(10):
        query, row = torch.randn(2, 6, 1, 64, dtype=dtype), torch.randn(2, 2, 1, 64, dtype=dtype)
        got = fast(query, row, *cache)
        assert_same(got, step_growing(query, row, *cache), rtol=tolerance, atol=tolerance)
        cache = got[1:]
    assert len(copies) == 4, "keys and values, once for each bucket"
    at_capacity = 2 * 2 * 1024 * 64 * dtype.itemsize
    assert temporary_bytes() < 1.5 * at_capacity, "heads are neither repeated nor widened"


def test_a_static_cache_is_not_copied():
    def step(query, row, keys, values, position):
        keys.index_copy_(2, position, row)
        values[:, :, position] = row * 2
        return attend(query, keys, values, torch.arange(1024)[None] <= position)

    fast = on_xla(step)
    ours = [torch.randn(1, 2, 1024, 64) for _ in range(2)]
    theirs = [x.clone() for x in ours]
    for position in torch.tensor([[5], [6]]):
        query, row = torch.randn(1, 6, 1, 64), torch.randn(1, 2, 1, 64)
        assert_same(fast(query, row, *ours, position), step(query, row, *theirs, position))
    assert_same(ours, theirs)
    assert temporary_bytes() < ours[0].nbytes
    with pytest.raises(IndexError):
        fast(query, row, *ours, torch.tensor([1024]))


def test_the_storage_of_a_grown_cache_holds_nothing_but_its_values():
    """`torch.save` writes all of it. Here, memory that was never written holds NaN."""
    fast = on_xla(lambda cache, new: torch.cat([cache, new], 1))
    for batch, length in [(3, 5), (4, 6), (11, 13), (3, 5)]:
        grown = fast(torch.ones(batch, length, 4), torch.ones(batch, 1, 4))
        stored = torch.empty(0).set_(grown.untyped_storage())
        assert stored.sum() == stored.count_nonzero() == grown.numel()
    assert len(stored) > grown.numel()
