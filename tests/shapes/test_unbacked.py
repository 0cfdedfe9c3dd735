"""Sizes that depend on data."""

import random

import pytest
import torch

import dynaxla
from tests.helpers import IS_OLDEST_TORCH, assert_same, on_xla, slow_except, value_and_grads

pytestmark = pytest.mark.usefixtures("data_dependent")


def assign_by_mask(x):
    y = x.clone()
    y[x > 0] = x[x > 0].softmax(0)
    return y


PROGRAMS = {
    "nonzero": lambda x: x[(x > 0).nonzero(as_tuple=True)] * (x > 0).nonzero()[:, 1],
    "mask": lambda x: x[x > 0].exp(),
    "mask of rows": lambda x: x[x[:, 0] > 0] @ x.t(),
    "mask of columns": lambda x: x[:, x[0] > 0].sum(1),
    "masked_select": lambda x: x.masked_select(x[0] > 0).square(),
    "assignment": assign_by_mask,
    "two masks": lambda x: torch.cat([x[x > 0], x[x < -0.5]]).flip(0),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, dim=0),
    "item": lambda x: x.sum() * torch.arange((x > 0).sum().item()),
    "tolist": lambda x: x.sum() + torch.ones((x[:2] > 0).sum(1).tolist()),
    "slice": lambda x: x.flatten()[: (x > 0).sum().item()] * 2,
}


@pytest.mark.parametrize(
    "name", slow_except(PROGRAMS, "mask", "nonzero", "assignment", "masked_select")
)
def test_values_and_gradients_for_none_some_and_all(name):
    fn = PROGRAMS[name]
    fast = on_xla(fn)
    for shift in (0.0, -9.0, 9.0, 1.0, -1.0):
        x = torch.randn(5, 4) + shift
        assert_same(value_and_grads(fast, x), value_and_grads(fn, x))
    assert dynaxla.stats().graphs == 1
    assert dynaxla.stats().xla_compiles <= 4


def test_what_follows_unique_is_bucketed():
    def fn(x):
        return x.unique().float().softmax(0)

    fast = on_xla(fn)
    for high in range(1, 12):
        x = torch.randint(0, high, (40,))
        assert_same(fast(x), fn(x))
    assert dynaxla.stats().xla_compiles == 2


def test_fifty_counts_from_a_threshold():
    def fn(x, t):
        picked = x[x > t]
        return (picked.softmax(0) * picked).sum()

    fast, x = on_xla(fn), torch.randperm(256) / 64.0
    for count in [0, 256, *random.Random(0).sample(range(1, 256), 48)]:
        threshold = (255.5 - count) / 64
        assert_same(fast(x, threshold), fn(x, threshold))
    assert dynaxla.stats().xla_compiles <= 8


def test_marked_unbacked_size_serves_zero_one_and_more():
    def fn(x):
        return x.softmax(0), (x * x.shape[0]).sum(0), x.mean(0)

    fast = on_xla(fn)
    for rows in (1, 0, 7, 2):
        x = torch.randn(rows, 3)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        assert_same(fast(x), fn(x))
    assert (dynaxla.stats().graphs, dynaxla.stats().xla_compiles) == (1, 1)


def test_relation_between_sizes_is_enforced():
    def fn(x, counts):
        total, rows = counts.tolist()
        torch._check(rows >= 0)
        torch._check(total == 12 * rows)
        return x.new_ones(total).view(rows, 12) * x

    fast, x = on_xla(fn), torch.randn(12)
    assert_same(fast(x, torch.tensor([24, 2])), fn(x, torch.tensor([24, 2])))
    # torch 2.11 gives an assert the line where its sizes were read.
    line = "total, rows" if IS_OLDEST_TORCH else r"torch._check\(total"
    with pytest.raises(RuntimeError, match=rf"(?s)12\*u1.*test_unbacked.py:\d+: {line}"):
        fast(x, torch.tensor([25, 2]))
    assert_same(fast(x, torch.tensor([36, 3])), fn(x, torch.tensor([36, 3])))


def test_range_is_enforced_before_anything_is_written():
    def fn(x, count):
        x.add_(1)
        n = count.sum().item()
        torch._check(n >= 1)
        torch._check(n <= 4)
        return x[:n] * 2

    fast, x = on_xla(fn), torch.zeros(6)
    for bad in (0, 5):
        with pytest.raises(RuntimeError, match=r"(?s)u0 [<>]= \d.*test_unbacked.py"):
            fast(x, torch.tensor([bad]))
    assert not x.any()
    assert fast(x, torch.tensor([3])).tolist() == [2, 2, 2]


def test_split_by_sizes_that_do_not_add_up_is_rejected():
    fast = on_xla(lambda x, sizes: [piece.sum() for piece in x.split(sizes.tolist())])
    x = torch.arange(6.0)
    assert [total.item() for total in fast(x, torch.tensor([2, 4]))] == [1, 14]
    for bad in ([2, 5], [-1, 7]):
        with pytest.raises(RuntimeError):
            fast(x, torch.tensor(bad))


NEED_ELEMENTS = {
    "max": torch.max,
    "amin": lambda x: x.amin(0),
    "argmax": torch.argmax,
    "min along": lambda x: x.min(0).values,
    "first": lambda x: x[0] * 1,
    "top two": lambda x: x.topk(2).values,
}


@pytest.mark.parametrize("name", NEED_ELEMENTS)
def test_op_that_needs_elements_raises_when_there_are_none(name):
    def fn(x):
        return NEED_ELEMENTS[name](x[x > 0])

    fast, x = on_xla(fn), torch.tensor([1.0, -2.0, 3.0])
    assert_same(fast(x), fn(x))
    for run in (fn, fast):
        with pytest.raises((IndexError, RuntimeError)):
            run(-x.abs())
