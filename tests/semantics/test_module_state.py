"""Whatever is done to a module after compiling it behaves as in eager."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import assert_same, on_xla, slow_except


def build():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def new_state(model):
    return {name: value * 2 + 1 for name, value in copy.deepcopy(model.state_dict()).items()}


def reload_into_empty(model):
    state = new_state(model)
    model.to_empty(device="cpu").load_state_dict(state)


def swap_bias(model):
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.arange(4.0)))


CHANGES = {
    "to": lambda model: model.to(torch.float64),
    "cpu": lambda model: model.cpu(),
    "to_empty": reload_into_empty,
    "share_memory": lambda model: model.share_memory()[0].weight.data.add_(1),
    "load_state_dict": lambda model: model.load_state_dict(new_state(model)),
    "assign": lambda model: model.load_state_dict(new_state(model), assign=True),
    "data": lambda model: setattr(model[0].weight, "data", torch.eye(4).t() * 2),
    "swap_tensors": swap_bias,
}


@pytest.fixture(params=[False, True], ids=["set data", "swap on conversion"])
def swapping(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("change", slow_except(CHANGES, "to", "swap_tensors"))
def test_change_after_a_training_step(change, swapping):
    model = build()
    reference, fast = copy.deepcopy(model), on_xla(model)
    for changed in (False, True):
        if changed:
            CHANGES[change](model)
            CHANGES[change](reference)
        x = torch.randn(5, 4, dtype=model[0].weight.dtype)
        assert_same(*(m(x).detach() for m in (fast, reference)), rtol=1e-4, atol=1e-4)
        for m in (fast, reference):
            m.zero_grad()
            m(x).sin().sum().backward()
        torch.testing.assert_close(
            model[0].weight.grad, reference[0].weight.grad, rtol=1e-4, atol=1e-4
        )
        torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_deleted_model_is_freed_without_a_reset():
    model = nn.Linear(8, 8)
    on_xla(model)(torch.randn(2, 8)).sum().backward()
    storage = weakref.ref(model.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("first_call", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_weight_at_an_odd_offset_is_realigned(first_call):
    model = nn.Linear(8, 8, bias=False)
    model.weight = nn.Parameter(torch.randn(65)[1:].view(8, 8))
    x, fast = torch.randn(8), on_xla(model)
    want = model(x).detach()
    with first_call():
        assert_same(fast(x), want)
    assert model.weight.data_ptr() % 64 == 0
    fast(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x.expand(8, 8))


def test_weight_shared_with_numpy_stays_shared():
    memory = np.zeros(40, dtype=np.float32)
    start = 1 if memory.ctypes.data % 64 == 0 else 0
    array = memory[start : start + 16]
    model = nn.Linear(4, 4, bias=False)
    model.weight = nn.Parameter(torch.from_numpy(array).view(4, 4))
    fast = on_xla(model)
    assert not fast(torch.ones(4)).any()
    array += 1
    assert fast(torch.ones(4)).tolist() == [4] * 4


def test_batch_norm_statistics_advance_in_both_modes(functionalize):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    reference, fast = copy.deepcopy(model), on_xla(model, functionalize=functionalize)
    for _ in range(2):
        x = torch.randn(4, 2, 5, 5)
        for m in (fast, reference):
            m(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model[1].weight.grad, reference[1].weight.grad, rtol=1e-4, atol=1e-4)
