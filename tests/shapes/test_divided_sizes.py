"""Sizes whose expressions have no value at some of the sizes of a bucket."""

import pytest
import torch
from torch.export import Dim

import dynaxla
from tests.helpers import assert_same, on_xla


@pytest.mark.parametrize(
    ("width", "lengths"),
    [(lambda n: n // 2, (12, 20)), (lambda n: n % 8, (12, 20)), (lambda n: n // 300, (600, 900))],
    ids=["half", "remainder", "large_divisor"],
)
def test_reshape_by_a_size_that_could_be_zero(width, lengths):
    def rows(x):
        return x.reshape(-1, width(x.shape[0])).softmax(1)

    fast = on_xla(rows, dynamic=True)
    for length in lengths:
        x = torch.randn(length, 7)
        assert_same(fast(x), rows(x))
    assert dynaxla.stats().executions == len(lengths)


def test_a_quotient_is_not_padded_to_the_square_of_its_size():
    """``[7n // (n // 2), n // 2]`` would take 7n x n / 2 elements."""

    def rows(x):
        return x.reshape(-1, x.shape[0] // 2).softmax(1)

    fast = on_xla(rows, dynamic=True)
    for length in (1000, 1002, 1004):
        x = torch.randn(length, 7)
        assert_same(fast(x), rows(x))
    assert dynaxla.stats().xla_compiles == 3


@pytest.mark.filterwarnings("ignore:the bundle takes only")
def test_a_bundle_refuses_a_size_that_makes_a_divisor_zero():
    def rows(x):
        return x.reshape(-1, x.shape[0] // 2).softmax(1)

    x = torch.randn(12, 7)
    with pytest.raises(dynaxla.DynaxlaError, match=r"divides by zero at x\[0\] = 1"):
        dynaxla.export(rows, (x,), dynamic_shapes=[{0: Dim.AUTO}], buckets=[1, 12])
    bundle = dynaxla.export(rows, (x,), dynamic_shapes=[{0: Dim.AUTO}], buckets=[12])
    assert_same(bundle(x), rows(x))
    with pytest.raises(dynaxla.DynaxlaError, match="the bundle needs"):
        bundle(x[:1])


def test_a_bundle_cuts_results_that_are_not_longest_at_its_buckets():
    def halves(x):
        return x[:, x.shape[1] // 2 :] + 1

    x = torch.randn(3, 12)
    bundle = dynaxla.export(halves, (x,), dynamic_shapes=[{1: Dim.AUTO}], buckets=[16])
    for length in (9, 16):
        x = torch.randn(3, length)
        assert_same(bundle(x), halves(x))
