"""A small write to a large input is repeated on it, and the input is never copied whole."""

import math
import random

import pytest
import torch

from dynaxla.compiler import executables
from tests.helpers import assert_same, latest_executable, on_xla, slow_except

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


def along(axis, index):
    return (slice(None),) * axis + (index,)


def spread(index, axis, like):
    return index.view([-1 if other == axis else 1 for other in range(3)]).expand_as(like)


ROW_WRITES = {
    "index_copy": lambda x, axis, i, y: x.index_copy_(axis, i, y),
    "index_add": lambda x, axis, i, y: x.index_add_(axis, i, y),
    "index_put": lambda x, axis, i, y: x.__setitem__(along(axis, i), y),
    "scatter": lambda x, axis, i, y: x.scatter_(axis, spread(i, axis, y), y),
    "slice": lambda x, axis, i, y: x[along(axis, slice(3, 3 + len(i)))].copy_(y),
    "product": lambda x, axis, i, y: x[along(axis, slice(2, 2 + len(i)))].mul_(y),
}


@pytest.mark.parametrize("dtype", slow_except([torch.float32, torch.bfloat16], torch.bfloat16))
def test_chains_of_writes_of_special_values_along_every_axis(dtype):
    """Each state is read. The chain is made on an input, and on a tensor that is returned."""
    rng = random.Random(0)
    steps = [(write, axis, rng.choice([0, 1, 1, 2])) for write in ROW_WRITES for axis in range(3)]
    rng.shuffle(steps)

    def chains(x, indices, rows):
        copy, seen = x.clone(), []
        for (write, axis, _), i, y in zip(steps, indices, rows, strict=True):
            for target in (x, copy):
                ROW_WRITES[write](target, axis, i, y)
            seen.append(x[3].clone())
        return copy, seen

    def special(*shape):
        values = torch.tensor([0, -0.0, math.nan, math.inf, -math.inf, 1, -2, 3, 0.5], dtype=dtype)
        return values[torch.randint(len(values), shape)]

    fast = on_xla(chains)
    for _ in range(10):
        ours, indices = special(40, 40, 40), [torch.randperm(6)[:count] for *_, count in steps]
        rows = [special(*(n if a == axis else 40 for a in range(3))) for _, axis, n in steps]
        theirs = ours.clone()
        got, want = fast(ours, indices, rows), chains(theirs, indices, rows)
        assert_same((got, ours), (want, theirs), rtol=0, atol=0)


def allocated_by(function, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@pytest.mark.parametrize(
    ("write", "count", "is_read"),
    slow_except(
        [("index_copy", 80, False), *((write, 12, True) for write in ROW_WRITES)],
        ("index_copy", 80, False),
        ("slice", 12, True),
    ),
)
def test_a_chain_of_writes_takes_no_copy_for_each(write, count, is_read):
    def chain(cache, indices, rows):
        sums = []
        for index, row in zip(indices, rows, strict=True):
            ROW_WRITES[write](cache, 1, index, row)
            sums += [cache.sum()] if is_read else []
        return sums

    cache, fast = torch.zeros(4, 1024, 64, dtype=torch.bfloat16), on_xla(chain)
    inputs = torch.arange(count)[:, None], torch.ones(count, 4, 1, 64, dtype=torch.bfloat16)
    expected = cache.clone()
    assert_same((fast(cache, *inputs), cache), (chain(expected, *inputs), expected))
    in_torch = allocated_by(fast, cache, *inputs) - allocated_by(chain, cache, *inputs)
    memory = latest_executable().get_compiled_memory_stats()
    assert in_torch + memory.output_size_in_bytes < cache.nbytes / 2
    assert memory.temp_size_in_bytes < (5 if is_read else 0.1) * cache.nbytes
