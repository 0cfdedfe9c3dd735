"""A large op that ATen runs much faster goes there, unless the user has ruled that out."""

import torch

import dynaxla
from tests.helpers import assert_same, check


def running_total(x):
    return (x * 2).cumsum(1) + 1


def test_only_a_large_op_is_delegated_and_that_shows():
    fast, x = torch.compile(running_total, backend="dynaxla", dynamic=False), torch.rand(512, 512)
    fast(x[:8])
    assert not dynaxla.stats().delegated_ops
    report = dynaxla.explain(fast, x)
    assert_same(report.result, running_total(x))
    assert dynaxla.stats().delegated_ops == {"aten.cumsum.default": 1}
    assert not dynaxla.stats().fallback_ops
    assert "aten.cumsum.default is delegated to ATen" in str(report)


def test_never_under_fallback_error_or_in_a_bundle():
    x = torch.rand(512, 512)
    check(running_total, x)
    torch.testing.assert_close(dynaxla.export(running_total, x)(x), running_total(x))
    assert not dynaxla.stats().delegated_ops


def test_a_small_scatter_into_a_large_input_stays_a_small_write():
    x, index = torch.zeros(512, 512), torch.tensor([[3]])
    fast = torch.compile(lambda x: x.scatter_add_(0, index, torch.ones(1, 1)), backend="dynaxla")
    assert fast(x) is x
    assert x.sum() == x[3, 0] == 1 and not dynaxla.stats().delegated_ops
