"""Export SmolLM2 with a static cache, and chat from the bundle. A restart traces nothing.

python examples/chat_from_bundle.py smollm2.bundle "What is the capital of France?"
"""

import sys
import time
from pathlib import Path

import torch
import transformers
from torch.export import Dim

import dynaxla

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONS, CHUNK = 1024, 128


class Decoder(torch.nn.Module):
    """From tokens and the position of the first, to the logits after the last."""

    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        shape = 1, config.num_key_value_heads, POSITIONS, config.head_dim
        # Buffers are the bundle's state: it keeps what the model writes to them.
        for layer in range(config.num_hidden_layers):
            self.register_buffer(f"keys_{layer}", torch.zeros(shape, dtype=model.dtype))
            self.register_buffer(f"values_{layer}", torch.zeros(shape, dtype=model.dtype))

    def forward(self, tokens, start):
        cache = transformers.StaticCache(self.model.config, POSITIONS)
        for number, layer in enumerate(cache.layers):
            layer.keys = self.get_buffer(f"keys_{number}")
            layer.values = self.get_buffer(f"values_{number}")
            layer.cumulative_length, layer.device = start.clone(), start.device
            layer.is_initialized = True
        return self.model(tokens, past_key_values=cache, logits_to_keep=1).logits[0, -1]


def export(model):
    example = torch.ones(1, 8, dtype=torch.long), torch.tensor(0)
    shapes = [{1: Dim("length", max=CHUNK)}, None]
    return dynaxla.export(Decoder(model), example, dynamic_shapes=shapes, buckets=[1, CHUNK])


def answer(bundle, prompt, most):
    """Yields tokens, greedily. Starting at position zero forgets what the cache held."""
    start, pending = 0, list(prompt)
    for _ in range(min(most, POSITIONS - len(prompt))):
        while pending:
            chunk, pending = pending[:CHUNK], pending[CHUNK:]
            logits = bundle(torch.tensor([chunk]), torch.tensor(start))
            start += len(chunk)
        pending = [int(logits.argmax())]
        yield pending[0]


def main(folder="smollm2.bundle", question="What is the capital of France?"):
    if not Path(folder).exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        export(model).save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    started, tokens = time.perf_counter(), []
    for token in answer(dynaxla.load(folder), prompt, 64):
        if not tokens:
            print(f"first token {time.perf_counter() - started:.1f} s after load")
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))
    print(f"{dynaxla.stats().xla_compiles} compilations, {dynaxla.stats().disk_hits} disk hits")


if __name__ == "__main__":
    main(*sys.argv[1:])
