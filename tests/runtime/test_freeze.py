"""Frozen weights are folded once, and again whenever they change."""

import copy
import gc
import math
import random
import weakref

import torch
from torch import nn
from torch.testing import assert_close

import dynaxla
from dynaxla.runtime.weights import derived
from tests.helpers import fails_on_oldest_torch, on_xla, temporary_bytes


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.depthwise = nn.Sequential(
            nn.Conv2d(16, 16, 3, groups=16, bias=False), nn.BatchNorm2d(16)
        )
        self.query, self.key, self.value = (nn.Linear(16, width) for width in (4, 5, 6))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.depthwise(self.stem(x)).flatten(2).mT.contiguous()
        return self.query(x), self.key(x).tanh(), self.value(x) * self.calls, self.key.bias * 2


def trained():
    model = Model()
    model(torch.randn(4, 16, 6, 6) * 3 + 1)
    return model.eval()


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


CHANGES = [
    lambda m: m.key.weight.data.add_(1),
    lambda m: m.stem[1].running_var.mul_(2),
    lambda m: m.load_state_dict({name: value * 0.5 for name, value in m.state_dict().items()}),
    lambda m: setattr(m.value.bias, "data", torch.ones(6)),
    lambda m: m.stem[0].weight.detach().numpy().fill(0.1),
    lambda m: setattr(m.stem[0].weight, "data", m.stem[0].weight.data.mT),
    fused_step,
]


@torch.no_grad()
def test_folded_once_and_again_after_each_kind_of_change(monkeypatch):
    model, x, folds = trained(), torch.randn(2, 16, 6, 6), []
    get = derived.DerivedValues.get
    monkeypatch.setattr(
        derived.DerivedValues, "get", lambda *a: get(*a[:-1], lambda: folds.append(1) or a[-1]())
    )
    reference, fast = copy.deepcopy(model), on_xla(model, freeze=True)
    for change in (lambda m: None, *CHANGES):
        change(model)
        change(reference)
        for _ in range(3):
            got = fast(x)
            assert_close(got, reference(x), rtol=1e-4, atol=1e-4)
            got[-1].zero_()
    assert len(folds) == 1 + len(CHANGES)
    text = dynaxla.explain(fast, x).stablehlo
    assert "rsqrt" not in text and "x15xf32>" in text


@torch.no_grad()
def test_two_models_share_a_graph_and_neither_is_kept_alive():
    models, x = [trained(), trained()], torch.randn(2, 16, 6, 6)
    for model in models * 2:
        assert_close(on_xla(model, freeze=True)(x)[0], model(x)[0], rtol=1e-4, atol=1e-4)
    assert dynaxla.stats().graphs == 1
    storage = weakref.ref(model.key.weight.untyped_storage())
    del models, model
    gc.collect()
    assert storage() is None


def test_a_graph_with_gradients_is_not_frozen():
    model, x = trained(), torch.randn(2, 16, 6, 6)
    got, want = (
        torch.autograd.grad(f(x)[0].sum(), model.stem[0].weight)
        for f in (on_xla(model, freeze=True), model)
    )
    assert_close(got, want, rtol=1e-4, atol=1e-4)


@torch.no_grad()
@fails_on_oldest_torch("refuses a batch norm's eps of zero")
def test_zeros_nan_and_infinities_in_any_weight_or_input():
    rng, model = random.Random(0), trained()
    model.depthwise[1].eps = 0.0
    fast, state = on_xla(model, freeze=True), copy.deepcopy(model.state_dict())
    for _ in range(60):
        model.load_state_dict(state)
        x = torch.randn(2, 16, 6, 6)
        floats = [t for t in (x, *model.state_dict().values()) if t.is_floating_point() and t.ndim]
        tensor = rng.choice(floats).view(-1)
        tensor[rng.randrange(len(tensor))] = rng.choice([0.0, math.inf, -math.inf, math.nan])
        reference = copy.deepcopy(model)
        assert_close(fast(x), reference(x), rtol=1e-3, atol=1e-3, equal_nan=True)
    empty = torch.randn(0, 16, 6, 6)
    assert_close(fast(empty), reference(empty), equal_nan=True)


@torch.no_grad()
def test_layers_whose_results_are_never_held_together_are_not_merged():
    layers, x, taken = nn.ModuleList(nn.Linear(8, 256) for _ in range(6)), torch.randn(256, 8), []

    def pooled(x):
        return [layer(x).tanh().sum(0) for layer in layers]

    for freeze in (False, True):
        assert_close(on_xla(pooled, freeze=freeze)(x), pooled(x), rtol=1e-4, atol=1e-3)
        taken.append(temporary_bytes())
    assert taken[1] <= taken[0]
