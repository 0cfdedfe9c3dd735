"""An expanded input reaches XLA at the size of its distinct elements."""

import pytest
import torch

from dynaxla.devices import Device
from tests.helpers import assert_same, on_xla, slow_except


@pytest.fixture
def transferred(monkeypatch):
    counts, put = [], Device.put

    def count(self, tensor, *sharding):
        counts.append(tensor.numel())
        return put(self, tensor, *sharding)

    monkeypatch.setattr(Device, "put", count)
    return counts


def uses(x):
    return x[:, 0] + 1, x.sum(1), (x * 2).amax(2), x[1:, 2:5], x.mT @ x[0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("repeated", slow_except([[1], [0, 1], [2]], [0, 1]))
def test_only_distinct_elements_are_transferred(repeated, dynamic, transferred):
    fast = on_xla(uses, dynamic=dynamic, buckets=[8, 96])
    for shape, offset in (([5, 70, 60], 0), ([6, 90, 50], 3)):
        distinct = torch.Size(1 if axis in repeated else n for axis, n in enumerate(shape))
        x = torch.randint(9, (distinct.numel() + offset,)).float()[offset:]
        x = x.view(distinct).expand(shape)
        ours = fast(x)
        assert_same(ours, uses(x))
        assert ours[3].data_ptr() == uses(x)[3].data_ptr()
    assert transferred and max(transferred) < x.numel() / 10, "padding included"


def test_gradients_flow_through_an_expanded_input():
    base, weight = torch.randn(1, 200, requires_grad=True), torch.randn(200, requires_grad=True)

    def gradients(function):
        return torch.autograd.grad(function(base.expand(100, 200), weight), (base, weight))

    def loss(x, weight):
        return (x * weight).tanh().mean()

    assert_same(gradients(on_xla(loss)), gradients(loss))
