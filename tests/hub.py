"""Pretrained models for tests. A failed download skips a test, and any other error fails it."""

import pytest
from huggingface_hub import hf_hub_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET50 = "microsoft/resnet-50"


def pretrained(kind, name, **settings):
    largest = "tokenizer.json" if "Tokenizer" in kind.__name__ else "model.safetensors"
    for file in ("config.json", largest):
        try:
            hf_hub_download(name, file)
        except Exception as error:
            pytest.skip(f"{file} of {name} cannot be downloaded: {type(error).__name__}")
    return kind.from_pretrained(name, **settings)
