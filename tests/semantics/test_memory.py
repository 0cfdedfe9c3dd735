"""What XLA allocates, by its own account of each executable."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import dynaxla
from dynaxla.compat import xla
from tests.helpers import check, on_xla

MIB = 2**20


@pytest.fixture
def allocations(monkeypatch):
    """The memory statistics of each executable, in order of compilation."""
    seen, compile_module = [], xla.compile_module

    def recording(*args):
        executable = compile_module(*args)
        seen.append(executable.get_compiled_memory_stats())
        return executable

    monkeypatch.setattr(xla, "compile_module", recording)
    return seen


@pytest.mark.slow
def test_checkpointing_lowers_the_peak(allocations):
    def block(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    def plain(x, *weights):
        return block(x, *weights).sum()

    def checkpointed(x, *weights):
        for first in range(0, len(weights), 4):
            x = checkpoint(block, x, *weights[first : first + 4], use_reentrant=False)
        return x.sum()

    peaks = []
    for fn in (plain, checkpointed):
        # Each activation takes one MiB.
        check(
            fn, torch.randn(4096, 64), *torch.randn(32, 64, 64) / 8, grad=True, rtol=1e-3, atol=1e-2
        )
        peaks.append(allocations[-1].argument_size_in_bytes + allocations[-1].temp_size_in_bytes)
    assert peaks[1] < 20 * MIB
    # Without checkpointing: the 32 saved activations, and few of their gradients at a time.
    assert 32 * MIB < peaks[0] < 40 * MIB


@pytest.mark.parametrize(("batch", "length"), [(1, 2048), (64, 256)])
def test_attention_never_holds_all_its_scores(batch, length, allocations):
    def fn(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    args = torch.randn(batch, 4, length, 8), torch.randn(batch, 1, 1, length)
    check(fn, *args, rtol=1e-4, atol=1e-4)
    assert allocations[0].temp_size_in_bytes < 64 * MIB / 4


WRITES = {
    "index_copy": lambda cache, at, row: cache.index_copy_(0, at, row * 2),
    "index_put": lambda cache, at, row: cache.__setitem__(at, row * 2),
    "slice": lambda cache, at, row: cache[3:4].copy_(row * 2),
    "select": lambda cache, at, row: cache[3].copy_(row[0] * 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_only_the_changed_row_leaves_xla(write, allocations):
    def step(cache, at, row):
        WRITES[write](cache, at, row)
        return cache.sum(0)

    fast, cache = on_xla(step), torch.zeros(1024, 8)
    assert fast(cache, torch.tensor([3]), torch.ones(1, 8)).tolist() == [2] * 8
    assert cache[3].tolist() == [2] * 8
    assert cache.sum() == 16
    assert allocations[0].output_size_in_bytes < cache.nbytes / 16


def test_row_write_that_nothing_reads_is_still_checked():
    fast, cache = on_xla(lambda c, at, row: (c.index_copy_(0, at, row), None)[1]), torch.zeros(4, 2)
    with pytest.raises(IndexError):
        fast(cache, torch.tensor([0, 4]), torch.ones(2, 2))
    assert not cache.any()
    fast(cache, torch.tensor([0, 3]), torch.ones(2, 2))
    assert cache[:, 0].tolist() == [1, 0, 0, 1]
    on_xla(lambda c, rows: (c[1:3].copy_(rows), None)[1])(cache, torch.full((2, 2), 5.0))
    assert cache[:, 0].tolist() == [1, 5, 5, 1]


def test_executable_with_large_temporaries_is_cached():
    def fn(x):
        first, second = (x @ x.t()).exp(), (x.sin() @ x.t()).exp()
        return first @ (second @ (first @ (second @ x)))

    x = torch.rand(2500, 4) / 8
    for compiles, hits in ((1, 0), (1, 1)):
        torch._dynamo.reset()
        check(fn, x, rtol=1e-4, atol=0)
        assert (dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (compiles, hits)
