"""A returned view of a written input lies where eager's does, wherever the input starts."""

import pytest
import torch

import dynaxla
from tests.helpers import on_xla


def write_and_view(a, b, c, d):
    n = a.shape[0] // 2
    even = a[..., ::2].fill_(-1.5)
    b.add_(1)
    c.t().mul_(2)
    d[1:].neg_()
    return even[:n], b[:n], b.split([1, b.shape[0] - 1])[1], c.t()[:, 1:n], d[n].unsqueeze(0), b * 2


def inputs(n, start, requires_grad):
    def fresh(*shape):
        values = torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)
        return values.requires_grad_(requires_grad).clone()

    return (
        fresh(n, 8)[:, start : start + 4],
        fresh(n + start)[start:],
        fresh(n + start, 3)[start:],
        fresh(5, n + start).t()[start:],
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_views_of_written_inputs_keep_their_offsets(requires_grad):
    compiled = on_xla(write_and_view, dynamic=True)
    for n, start in ((6, 2), (16, 3)):
        given, reference = inputs(n, start, requires_grad), inputs(n, start, requires_grad)
        got, want = compiled(*given), write_and_view(*reference)
        torch.testing.assert_close((got, given), (want, reference))
        assert [y.storage_offset() for y in got] == [y.storage_offset() for y in want]
        assert [y.data_ptr() - given[1].data_ptr() for y in got[1:3]] == [0, 4]
    assert dynaxla.stats().executions == 2
