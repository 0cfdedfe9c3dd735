"""A resident tensor means what eager's does, with no `torch.compile`."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dynaxla
from dynaxla.torch_device import buckets
from tests.helpers import assert_same


def writes_through_views(x):
    row, kept = x[1], x.clone()
    x[1:3, 2] = 5
    x.T[0].mul_(3)
    x.view(-1)[3:17:2].add_(1)
    x[x > 1] = 0
    return x, row, kept


@pytest.mark.parametrize(
    "fn",
    [
        writes_through_views,
        lambda x: (x.T @ x, x.T * 2, x[1:, ::2].sum(0)),
        lambda x: (x[x > 0], x.view(torch.int32) >> 20, x.as_strided((3, 3), (1, 2), 4) + 0),
        lambda x: torch.add(x[0], 1, out=x[1]).unsqueeze_(0),
    ],
)
def test_values_strides_and_aliasing(device, fn):
    x = torch.randn(4, 6)
    assert_same(fn(x.to(device)), fn(x.clone()), check_device=False)
    assert dynaxla.stats().executions and not dynaxla.stats().fallback_ops


def test_changing_sizes_and_numbers_rarely_compile(device, monkeypatch):
    # The size of a weight is a constant, and other tests have had weights.
    monkeypatch.setattr(buckets, "_of_weights", set())
    for n in range(2, 60):
        x = torch.randn(n, 5)
        got, want = ((y * (n / 7)).softmax(0)[1:].sum(1) for y in (x.to(device), x))
        assert_close(got.cpu(), want)
    assert dynaxla.stats().xla_compiles <= 24 < dynaxla.stats().executions / 6


def test_an_op_without_a_rule_runs_on_the_host_and_is_counted(device):
    x = torch.randn(3, 3)
    assert_close(torch.linalg.matrix_exp(x.to(device)).cpu(), torch.linalg.matrix_exp(x))
    assert dynaxla.stats().fallback_ops == {"aten.linalg_matrix_exp.default": 1}


def test_an_op_that_only_checks_raises(device):
    assert_close(torch.linalg.inv(torch.eye(2, device=device) * 2).cpu(), torch.eye(2) / 2)
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.inv(torch.zeros(2, 2, device=device))


def test_mixing_devices_and_running_out_of_memory_raise_as_on_cuda(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        x + torch.ones(3)
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(1 << 42, device=device)
    assert (x + torch.tensor(1.0)).tolist() == [2, 2, 2]


def test_device_bytes_follow_the_tensors(device):
    before = dynaxla.stats().device_bytes
    x = torch.ones(256, 256).to(device)
    view = x[1]
    del x
    assert dynaxla.stats().device_bytes - before == 256 * 256 * 4
    assert torch.pjrt.memory_allocated() == dynaxla.stats().device_bytes
    del view
    assert dynaxla.stats().device_bytes <= before


def test_moving_saving_copying_and_printing(device):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    weight = model[1].weight = model[0].weight
    wanted, file = copy.deepcopy(model.state_dict()), io.BytesIO()
    assert model.to(device)[1].weight is model[0].weight is weight
    twin = copy.deepcopy(model)
    torch.save(model.state_dict(), file)
    weight.data.zero_()
    for place in (None, "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert loaded["1.bias"].device == torch.device(place or device)
        assert_close(loaded, wanted, check_device=False)
    assert_close(pickle.loads(pickle.dumps(twin)).state_dict(), wanted, check_device=False)
    assert_close(twin.cpu().state_dict(), wanted)
    assert repr(torch.arange(3, device=device)) == f"tensor([0, 1, 2], device='{device}')"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(device, kind):
    eager, x = kind(4, 4), torch.randn(2, 3, 4)
    model = copy.deepcopy(eager).to(device)
    outputs = [model(x.to(device))[0], eager(x)[0]]
    for output in outputs:
        output.square().sum().backward()
    assert_close(*outputs, check_device=False)
    assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)), check_device=False)


def test_seeds_and_generator_state(device):
    def draw():
        return torch.randn(64, device=device).cpu()

    torch.manual_seed(3)
    first, state, on_cpu = draw(), torch.pjrt.get_rng_state(), torch.get_rng_state()
    second = draw()
    assert not first.equal(second) and torch.get_rng_state().equal(on_cpu)
    torch.pjrt.set_rng_state(state)
    assert draw().equal(second)
    torch.manual_seed(3)
    assert draw().equal(first)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_and_checkpointed_dropout(device, is_compiled):
    layer, x = nn.Linear(8, 8).to(device), torch.ones(64, device=device, requires_grad=True)

    def fn(x):
        dropped = checkpoint(lambda x: nn.functional.dropout(x).square(), x, use_reentrant=False)
        with torch.autocast(device.type, torch.bfloat16):
            return dropped, layer(x.view(8, 8)), layer(x.view(8, 8)).softmax(0)

    dropped, narrow, wide = torch.compile(fn, backend="dynaxla", disable=not is_compiled)(x)
    dropped.sum().backward()
    assert_close(x.grad.cpu(), 2 * dropped.detach().cpu())
    assert 0 < x.grad.count_nonzero() < 64
    assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers(device):
    total = torch.zeros((), device=device)
    for batch in torch.utils.data.DataLoader(torch.arange(8.0), 4, num_workers=1, pin_memory=True):
        total += batch.to(device, non_blocking=True).sum()
    assert total.item() == 28


@pytest.mark.slow
def test_nothing_is_registered_unasked_and_a_taken_slot_is_named():
    code = """
import pytest, torch, dynaxla
torch.compile(torch.sin, backend="dynaxla")(torch.ones(2))
with pytest.raises(dynaxla.DynaxlaError, match="no PJRT plugin"):
    dynaxla.device("abacus")
assert not hasattr(torch, "pjrt")
torch.utils.rename_privateuse1_backend("npu")
with pytest.raises(dynaxla.DynaxlaError, match="'npu' has taken it"):
    dynaxla.device("cpu")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
