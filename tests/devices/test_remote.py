"""`options={"device": ...}`, on a second CPU client that really copies."""

import copy
import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynaxla
from dynaxla.runtime.weights import derived
from tests.devices.models import gradients
from tests.helpers import assert_same, check, on_xla


def moved(call, *args):
    """The result, with the bytes and the weights that were uploaded for it."""
    dynaxla.reset_stats()
    result, stats = call(*args), dynaxla.stats()
    assert stats.executions and not stats.fallback_ops
    return result, stats.uploaded_bytes, stats.weight_uploads


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 8))


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


@torch.no_grad()
def test_weights_are_uploaded_once_and_again_when_they_change():
    model, x = mlp(), torch.randn(2, 64)
    fast, first = on_xla(model, device="cpu"), model[0].weight
    assert moved(fast, x)[1:] == (size_of(model) + x.nbytes, 4)
    writes = [
        lambda: first.add_(1),
        lambda: first.data.mul_(0.5),
        lambda: setattr(first, "data", torch.randn_like(first)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn_like(first))),
        lambda: np.copyto(model[0].weight.detach().numpy(), 0.25),
    ]
    for write in writes:
        model(x)
        assert moved(fast, x)[1:] == (x.nbytes, 0)
        assert dynaxla.stats().downloaded_bytes == 2 * 8 * 4
        write()
        result, *uploads = moved(fast, x)
        assert uploads == [first.nbytes + x.nbytes, 1]
        assert_same(result, model(x))
    assert moved(fast, torch.randn(5, 64))[2] == 0


@torch.no_grad()
def test_weights_that_numpy_owns_and_models_that_share_a_graph():
    array, x = np.ones((3, 3), np.float32), torch.randn(2, 3)
    models = [nn.Linear(3, 3, bias=False) for _ in range(2)]
    models[0].weight = nn.Parameter(torch.from_numpy(array))
    fast = on_xla(lambda model, x: model(x), device="cpu")
    assert [moved(fast, model, x)[2] for model in models * 2] == [1, 1, 0, 0]
    array[1] = 7
    assert_same(fast(models[0], x), models[0](x))


def test_a_training_step_uploads_each_weight_once():
    model, x = mlp(), torch.randn(2, 64)
    model[0].requires_grad_(False)
    reference, fast = copy.deepcopy(model), on_xla(model, device="cpu")

    def step(model, call):
        call(x.clone().requires_grad_()).square().sum().backward()
        torch.optim.AdamW(model[2].parameters(), fused=True).step()
        model.zero_grad()

    for weights in (4, 2, 2):
        _, uploaded, count = moved(step, model, fast)
        step(reference, reference)
        assert count == weights
    assert uploaded < 2 * size_of(model[2])
    assert_same(model.state_dict(), reference.state_dict())
    copies = [
        e.kept for w in model.parameters() for e in derived._entries[w.untyped_storage()].values()
    ]
    assert [watch.is_free for [watch], _ in copies] == [True] * 4


def test_buffers_that_a_graph_writes():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    reference, fast = copy.deepcopy(model), on_xla(model, device="cpu")
    for x in torch.randn(3, 2, 2, 5, 5):
        want = gradients(reference, reference, x)
        assert_same(gradients(model, fast, x), want, rtol=1e-4, atol=1e-4)
    assert_same(model.state_dict(), reference.state_dict())


def test_a_copy_goes_with_its_weight():
    model = nn.Linear(3, 3)
    on_xla(model, device="cpu")(torch.ones(3))
    gc.collect()
    before = len(derived._entries)
    model.weight.data = torch.ones(3, 3)
    gc.collect()
    assert len(derived._entries) == before - 1


def test_every_dtype_and_layout_travels_whole():
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float64]
    dtypes += [torch.complex64, torch.complex128]
    tensors = [(torch.randn(3, 4) * 5).abs().to(dtype).T for dtype in dtypes]
    tensors += [torch.tensor(2**40 + 1), torch.tensor(1 + 2**-40, dtype=torch.float64)]
    tensors += [torch.ones(0, 2), torch.randn(9)[1::2], torch.randn(2, dtype=torch.cfloat).conj()]
    check(lambda xs: [x + x for x in xs], tensors, options={"device": "cpu"}, rtol=0, atol=0)
    check(lambda: torch.arange(3), options={"device": "cpu"})


def test_an_input_is_written_back_and_a_result_is_its_own():
    fast, x = on_xla(lambda x: x.add_(1) * 2, device="cpu"), torch.zeros(16)
    first, second = fast(x), fast(x)
    assert (x[0], first[0], second[0]) == (2, 2, 4)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("tpu", r"pip install 'jax\[tpu\]'"),
        ("cuda", r"pip install 'jax\[cuda1\d\]'|did not start"),
        ("abacus", "no PJRT plugin for device 'abacus'"),
    ],
)
def test_a_missing_plugin_says_what_to_install(device, message):
    if torch.cuda.is_available():
        pytest.skip("this machine has an accelerator")
    with pytest.raises(dynaxla.DynaxlaError, match=message):
        on_xla(torch.sin, device=device)(torch.ones(2))


def test_the_portable_forms_of_the_ops_that_the_cpu_has_its_own_for():
    def fn(image, kernel, depthwise, q, k, mask, table):
        return [
            F.conv2d(image, kernel, stride=2, padding=1, dilation=2),
            F.conv2d(image, depthwise, groups=4),
            F.conv_transpose2d(image, kernel, stride=2, output_padding=1),
            F.scaled_dot_product_attention(q, k, k, mask.detach(), enable_gqa=True),
            q @ q.mT,
            (q.bfloat16() @ table[:8, :4].bfloat16()).float().detach().mul(0.25).round(),
            table.sum(0),
            table.log_softmax(0),
            table.amax(0),
        ]

    shapes = (2, 4, 7, 6), (4, 4, 3, 3), (4, 1, 3, 3), (2, 4, 5, 8), (2, 2, 6, 8), (5, 6), (5000, 4)
    args = map(torch.randn, shapes)
    check(fn, *args, grad=True, options={"device": "cpu"}, rtol=1e-4, atol=1e-3)
