"""A small write to a large input is repeated on it, and the input is never copied whole."""

import pytest
import torch

from dynaxla.compiler import executables
from tests.helpers import assert_same, on_xla

WRITES = {
    "index_add": lambda x, i, y: x.index_add_(0, i, y, alpha=2),
    "scatter": lambda x, i, y: x.scatter_(0, i[:, None].expand(2, 64), y),
    "scatter_add": lambda x, i, y: x.scatter_add_(0, i[:, None].expand(2, 64), y),
    "index_fill": lambda x, i, y: x.index_fill_(0, i, 3),
    "flat view": lambda x, i, y: x.view(-1)[5:9].add_(1),
    "transposed": lambda x, i, y: x.t()[3, 7:9].mul_(y[:, 0]),
    "nested": lambda x, i, y: x[100:].view(2, -1, 64)[1].index_copy_(0, i, y),
    "diagonal": lambda x, i, y: x.diagonal().zero_(),
    "twice": lambda x, i, y: (x[0].add_(y[0]), x[1].add_(x[0])),
    "swap": lambda x, i, y: (old := x[0].clone(), x[0].copy_(x[1]), x[1].copy_(old)),
    "shift": lambda x, i, y: x[1:9].copy_(x[:8].clone()),
    "two scatters": lambda x, i, y: x.index_put_((i,), y).index_add_(0, i, y),
}


def write_all(tensors, i, y):
    for write, x in zip(WRITES.values(), tensors, strict=True):
        write(x, i, y)


def test_only_what_changes_is_written():
    ours = [torch.randn(2048, 64) for _ in WRITES]
    theirs, fast = [x.clone() for x in ours], on_xla(write_all)
    for _ in range(2):
        i, y = torch.randperm(99)[:2], torch.randn(2, 64)
        fast(ours, i, y)
        write_all(theirs, i, y)
    assert_same(ours, theirs)
    latest = max(executables._live, key=lambda executable: executable.last_used)
    memory = latest.loaded.get_compiled_memory_stats()
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < ours[0].nbytes / 8

    with pytest.raises((IndexError, RuntimeError)):
        fast(ours, torch.tensor([0, 2048]), y)
    assert_same(ours, theirs)
