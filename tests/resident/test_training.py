"""Compiled graphs and unchanged loops on a resident device."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import dynaxla
from tests.helpers import on_xla, slow_except

OPTIMIZERS = [
    "AdamW",
    "SGD",
    "Adam",
    "Adadelta",
    "Adagrad",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]


def deep():
    return nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(8, 8), nn.Tanh())))


@pytest.mark.parametrize("name", slow_except(OPTIMIZERS, "AdamW", "SGD"))
def test_a_step_takes_few_executions_and_a_schedule_compiles_nothing(device, name):
    eager, batches = deep(), torch.randn(4, 2, 3, 8)
    model = copy.deepcopy(eager).to(device)
    for module, forward, place in [(eager, eager, "cpu"), (model, on_xla(model), device)]:
        optimizer = getattr(torch.optim, name)(module.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for halves in batches:
            dynaxla.reset_stats()
            optimizer.zero_grad()
            for x in halves:
                forward(x.to(place)).square().mean().backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            optimizer.step()
            schedule.step()
    stats = dynaxla.stats()
    assert stats.executions <= 40 and not stats.xla_compiles and not stats.fallback_ops
    assert stats.uploaded_bytes + stats.downloaded_bytes < 1000
    assert_close(model.state_dict(), eager.state_dict(), check_device=False, atol=1e-4, rtol=1e-4)


FUSED = [
    ("AdamW", {"amsgrad": True}),
    ("Adam", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {}),
]


@pytest.mark.parametrize(("name", "settings"), slow_except(FUSED, FUSED[0]))
def test_a_fused_step_under_a_scaler_moves_no_state(device, name, settings):
    eager, batches = nn.Linear(64, 64), torch.randn(4, 1, 64)
    batches[1, 0, 0], model = torch.inf, copy.deepcopy(eager).to(device)
    for module in (eager, model):
        place = module.weight.device
        optimizer = getattr(torch.optim, name)(module.parameters(), 0.01, fused=True, **settings)
        scaler = torch.amp.GradScaler(place.type)
        for x in batches:
            dynaxla.reset_stats()
            optimizer.zero_grad()
            scaler.scale(module(x.to(place)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert dynaxla.stats().uploaded_bytes + dynaxla.stats().downloaded_bytes < 1000
    assert dynaxla.stats().executions <= 40
    assert scaler.get_scale() == 2**15
    assert_close(model.state_dict(), eager.state_dict(), check_device=False)


def test_a_write_is_in_place_and_spares_a_clone(device):
    cache = torch.zeros(64, 64).to(device) + 0
    view, kept = cache[3], cache.clone()
    write = on_xla(lambda cache, at: cache.index_fill_(0, at, 2.0).sum())
    dynaxla.reset_stats()
    assert write(cache, torch.tensor([3]).to(device)).item() == 128
    assert dynaxla.stats().uploaded_bytes + dynaxla.stats().downloaded_bytes < 64
    assert (view.sum().item(), kept.sum().item()) == (128, 0)


def test_a_failed_check_raises_before_any_state_is_spent(device):
    table = nn.Embedding(4, 4).to(device)
    before, optimizer = table.weight.detach().cpu(), torch.optim.SGD(table.parameters(), 1.0)
    with pytest.raises(IndexError):
        on_xla(table)(torch.tensor([1, 9]).to(device)).sum().backward()
        optimizer.step()
    assert_close(table.weight.detach().cpu(), before)

    cache = torch.ones(4, 4, device=device)
    with pytest.raises(IndexError):
        on_xla(lambda x, at: x.index_fill_(0, at, 2.0).sum())(
            cache, torch.tensor([1, 9]).to(device)
        ).item()
    assert cache.eq(1).all()


def test_verify_compares_with_the_host(device):
    eager, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    model = copy.deepcopy(eager).to(device)
    on_xla(lambda x: torch.rand_like(x) + x, verify=True)(x.to(device))
    assert_close(on_xla(model, verify=True)(x.to(device)).cpu(), eager(x))
    assert_close(model.state_dict(), eager.state_dict(), check_device=False)


def llama(**settings):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, **settings)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_moves_only_its_tokens(device, cache):
    eager, ids = llama(initializer_range=0.3).eval(), torch.randint(64, (2, 5))
    model = dynaxla.optimize(copy.deepcopy(eager).to(device))
    settings = {"max_new_tokens": 8, "cache_implementation": cache, "eos_token_id": None}
    dynaxla.reset_stats()
    got = model.generate(ids.to(device), **settings).cpu()
    assert dynaxla.stats().uploaded_bytes + dynaxla.stats().downloaded_bytes < 8 * 2000
    assert_close(got, eager.generate(ids, **settings))


@pytest.mark.slow
def test_libraries_do_not_take_it_for_the_machines_accelerator(device, tmp_path):
    assert getattr(torch.accelerator.current_accelerator(), "type", None) != device.type
    torch.accelerator.empty_cache()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (4, 6))]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, save_strategy="no")
    assert transformers.Trainer(llama(), arguments, train_dataset=rows).train().training_loss > 0
