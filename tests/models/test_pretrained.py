import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
)

import dynaxla
from tests.helpers import assert_same, on_xla
from tests.hub import DISTILGPT2, MINILM, RESNET50, pretrained


def sentences(name):
    tokenizer = pretrained(AutoTokenizer, name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["A short one.", "This sentence is longer, so the other one needs a mask."]
    return tokenizer(texts, padding=True, return_tensors="pt")


def image(name):
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "make_inputs"),
    [
        (AutoModel, MINILM, sentences),
        (AutoModelForCausalLM, DISTILGPT2, sentences),
        (AutoModelForImageClassification, RESNET50, image),
    ],
    ids=["minilm", "distilgpt2", "resnet50"],
)
@torch.no_grad()
def test_matches_eager_and_no_weight_is_left_to_copy(kind, name, make_inputs):
    model, inputs = pretrained(kind, name), make_inputs(name)
    want = model(**inputs)[0]
    tied = len({parameter.data_ptr() for parameter in model.parameters()})

    assert_same(on_xla(model)(**inputs)[0], want, rtol=1e-4, atol=1e-4)

    assert (dynaxla.stats().graphs, dynaxla.stats().executions) == (1, 1)
    assert [n for n, parameter in model.named_parameters() if parameter.data_ptr() % 64] == []
    assert len({parameter.data_ptr() for parameter in model.parameters()}) == tied
    torch.testing.assert_close(model(**inputs)[0], want, rtol=1e-4, atol=1e-4)
