"""`unique` and `bincount`, whose lengths depend on data."""

import pytest
import torch

from tests.helpers import assert_same, fails_on_oldest_torch, on_xla

BOTH = {"return_inverse": True, "return_counts": True}


@fails_on_oldest_torch("traces the counts of `unique` with the dtype of its input")
def test_unique_of_elements_slices_and_runs():
    def function(x, y):
        return (
            x.unique(),
            x.unique(dim=1, **BOTH),
            x.unique_consecutive(dim=-1, **BOTH),
            y.unique(return_counts=True),
        )

    fast = on_xla(function, dynamic=True, buckets=[32])
    for columns in (9, 11):
        x = (
            torch.randint(-1, 1, (2, columns))
            + torch.iinfo(torch.int64).max * torch.eye(2, 1).long()
        )
        y = torch.tensor([1, torch.nan, -0.0, 0.0, 1, -torch.inf, torch.nan])
        assert_same(fast(x, y), function(x, y))


def test_bincount():
    def function(x, weights):
        return x.bincount(minlength=6), x.int().bincount(weights), x.bincount(weights.half())

    fast, weights = on_xla(function), torch.randn(4)
    for x in ([0, 3, 3, 1], [2, 9, 2, 0]):
        assert_same(fast(torch.tensor(x), weights), function(torch.tensor(x), weights))
    with pytest.raises(RuntimeError, match="non-negative"):
        fast(torch.tensor([1, -1, 0, 2]), weights)


@fails_on_oldest_torch("traces the counts of `unique` with the dtype of its input")
def test_each_op_of_nothing_has_eagers_dtypes():
    def function(x, y):
        return (
            [x.bincount(weights, minlength=2) * 2 for weights in (None, y, y.double(), x)],
            [x.int().bincount(y), x.unique(**BOTH), y.unique_consecutive(**BOTH)],
            [y.nonzero(), y[y > 0], y.masked_select(y > 0), y.histc(2), y.unique(dim=0, **BOTH)],
            [y.repeat_interleave(x), torch.repeat_interleave(x.int())],
        )

    inputs = torch.zeros(0, dtype=torch.long), torch.zeros(0)
    assert_same(on_xla(function)(*inputs), function(*inputs))


def test_weights_of_another_length_are_refused():
    with pytest.raises(RuntimeError, match="same length"):
        on_xla(lambda x, weights: x.bincount(weights))(torch.arange(3), torch.ones(1))
