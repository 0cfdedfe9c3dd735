"""Counts of XLA compilations on the workloads that cause recompile storms."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn

import dynaxla
from dynaxla.compiler.buckets import Ladder
from tests.helpers import assert_same, on_xla

pytestmark = pytest.mark.slow


def small_bert(**changes):
    config = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"intermediate_size": 64, "vocab_size": 99, **changes}
    return transformers.BertModel(transformers.BertConfig(**config)).eval()


def assert_same_gradients(model, reference):
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_bert_with_a_mask_over_eighteen_shapes(dtype):
    model = small_bert().to(dtype)
    fast = on_xla(model)
    # A few roundings of values up to 4, over two layers.
    tolerance = {"rtol": 0, "atol": max(1e-5, 8 * torch.finfo(dtype).eps)}
    for batch in (1, 2):
        for length in range(1, 10):
            ids = torch.randint(0, 99, (batch, length))
            mask = torch.ones_like(ids)
            mask[-1, length // 2 + 1 :] = 0
            assert_same(fast(ids, mask).to_tuple(), model(ids, mask).to_tuple(), **tolerance)
    assert dynaxla.stats().graphs <= 4
    assert dynaxla.stats().xla_compiles <= 6


@torch.no_grad()
def test_encoder_on_two_hundred_lengths():
    model = small_bert(num_hidden_layers=1)
    fast, lengths = on_xla(model), random.Random(0).choices(range(2, 513), k=200)
    for length in lengths:
        ids = torch.randint(0, 99, (1, length))
        assert_same(fast(ids).to_tuple(), model(ids).to_tuple())
    compiles = dynaxla.stats().xla_compiles
    assert compiles <= 16
    for length in lengths[::5]:
        fast(torch.randint(0, 99, (1, length)))
    assert dynaxla.stats().xla_compiles == compiles


@torch.no_grad()
def test_six_layer_bert_wastes_little_on_padding(monkeypatch):
    """The ladder of the real model's segment, asked without running two hundred passes."""
    ladders = []
    choose = Ladder.choose
    monkeypatch.setattr(Ladder, "choose", lambda self, *a: ladders.append(self) or choose(self, *a))
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=6)).eval()
    ids = torch.randint(0, 99, (1, 5))
    torch._dynamo.mark_dynamic(ids, 1)
    assert_same(on_xla(model)(ids).to_tuple(), model(ids).to_tuple(), rtol=1e-4, atol=1e-4)
    [symbol] = ladders[0].segment.sizing
    lengths, compiled, padded = random.Random(0).choices(range(2, 513), k=200), [], 0
    for length in lengths:
        sizing = choose(ladders[0], {symbol: length}, compiled)
        compiled += [sizing] if sizing not in compiled else []
        padded += ladders[0].seconds_on({symbol: length}, sizing)
    # Dynamo's static graph and the first exact size take two more.
    assert len(compiled) + 2 <= 16
    assert padded <= 1.15 * sum(ladders[0].seconds({symbol: length}) for length in lengths)


def test_training_loop_on_fifty_lengths():
    config = transformers.GPT2Config(
        n_embd=64, n_layer=1, n_head=2, vocab_size=99, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    model = transformers.GPT2LMHeadModel(config)
    reference, fast = copy.deepcopy(model), on_xla(model, fullgraph=False)
    for length in random.Random(0).choices(range(2, 129), k=50):
        ids = torch.randint(0, 99, (4, length))
        losses = [m(ids, labels=ids, use_cache=False).loss for m in (fast, reference)]
        for m, loss in zip((model, reference), losses, strict=True):
            m.zero_grad()
            loss.backward()
        torch.testing.assert_close(*losses)
        assert_same_gradients(model, reference)
    assert dynaxla.stats().xla_compiles <= 16


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generate_with_a_growing_cache(family):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": 99}
    if family == "llama":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    prompt = torch.randint(3, 99, (1, 7))
    settings = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    want = model.generate(prompt, **settings)
    model.forward = on_xla(model.forward)
    assert torch.equal(model.generate(prompt, **settings), want)
    assert dynaxla.stats().executions >= 64
    assert dynaxla.stats().xla_compiles <= 8


def test_convnet_training_with_a_changing_batch():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 4, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 5),
    )
    reference, fast = copy.deepcopy(model), on_xla(model, buckets=[16])
    for batch in range(2, 12):
        x, labels = torch.randn(batch, 3, 12, 12), torch.randint(0, 5, (batch,))
        for m in (fast, reference):
            m.zero_grad()
            nn.functional.cross_entropy(m(x), labels).backward()
        assert_same_gradients(model, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert dynaxla.stats().xla_compiles == 4


class Experts(nn.Module):
    def __init__(self, width=32, count=8):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            out = out.index_add(0, rows, expert(x[rows]).relu() * weights[rows, slots, None])
        return out


def test_mixture_of_experts_settles(data_dependent):
    model = Experts()
    reference, fast = copy.deepcopy(model), on_xla(model)
    for step in range(30):
        x = torch.randn(64, 32)
        outputs = [m(x) for m in (fast, reference)]
        for m, out in zip((model, reference), outputs, strict=True):
            m.zero_grad()
            out.square().mean().backward()
        torch.testing.assert_close(*outputs)
        assert_same_gradients(model, reference)
        if step == 9:
            settled = dynaxla.stats().xla_compiles
    assert dynaxla.stats().xla_compiles == settled
