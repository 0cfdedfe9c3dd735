"""Attention takes key and value heads as they are, where a model repeats them for it."""

import math
import random

import torch
import torch.nn.functional as F

from dynaxla.passes import grouped_heads, pipeline
from tests.helpers import assert_same, on_xla, temporary_bytes


def attention(query, key, value):
    """The second is no repetition of each head in its place, and must stay as it is."""
    interleaved = (x.repeat_interleave(3, 1) for x in (key, value))
    tiled = (x[:, None, :, :2].expand(2, 3, 2, 2, 8).reshape(2, 6, 2, 8) for x in (key, value))
    return [F.scaled_dot_product_attention(query, *pair) for pair in (interleaved, tiled)]


def operands():
    return torch.randn(2, 6, 5, 8), torch.randn(2, 2, 64, 8), torch.randn(2, 2, 64, 8)


def test_it_equals_the_plain_form_and_takes_less_memory(monkeypatch, tmp_path):
    def results():
        torch._dynamo.reset()
        torch.manual_seed(0)
        rng, fast, found = random.Random(0), on_xla(attention), []
        for _ in range(30):
            inputs = operands()
            flat = rng.choice(inputs).view(-1)
            flat[rng.randrange(len(flat))] = rng.choice([0.0, math.inf, -math.inf, math.nan])
            found.append(fast(*inputs))
        inputs = operands()
        assert_same(fast(*inputs), attention(*inputs))
        return found, temporary_bytes()

    got, taken = results()
    others = [each for each in pipeline.PASSES if each is not grouped_heads.unrepeat]
    monkeypatch.setattr(pipeline, "PASSES", others)
    monkeypatch.setenv("DYNAXLA_CACHE_DIR", str(tmp_path / "plain"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "plain"))
    want, taken_plainly = results()
    assert_same(got, want)
    assert taken < taken_plainly
