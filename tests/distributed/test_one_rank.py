"""DDP and a collective in this process, with a group of one. test_two_ranks.py has the rest."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist

import dynaxla
from tests.helpers import on_xla

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch was built without it")


@pytest.fixture(autouse=True)
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # The group sets a hook of its own, for good.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def test_compiled_ddp_has_the_gradients_of_eager():
    model, x = Layer(4, 3), torch.randn(2, 4)
    reference = copy.deepcopy(model)
    fast = on_xla(torch.nn.parallel.DistributedDataParallel(model), fullgraph=False)
    for module in (fast, reference):
        module(x).square().sum().backward()
    torch.testing.assert_close(model.weight.grad, reference.weight.grad)
    assert dynaxla.stats().executions == 2


def test_a_collective_runs_between_two_segments():
    def fn(x):
        total = x * 2
        dist.all_reduce(total)
        return total + 1

    assert on_xla(fn)(torch.ones(2)).tolist() == [3, 3]
    assert dynaxla.stats().executions == 2
