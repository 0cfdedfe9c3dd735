"""Builders of the rows that generate text."""

import copy
import time
from functools import partial

import torch
from transformers import AutoTokenizer, StaticCache

from benchmarks.models import SMOLLM2

# Its next word is certain, so that every contender picks the same one.
_TEXT = (
    "This short lesson is about rivers, how they shape the land, and why people live near them. "
    "A river begins as rain or melting snow on high ground. Small streams join one another as they "
    "run downhill, and the water cuts a valley into the rock. Lower down, the land is flatter and "
    "the current slows, so the river drops its sand and mud and winds from side to side. Farmers "
    "have always settled on these plains, because the soil is rich and boats can carry the harvest "
    "to market. Many of the largest cities in the world grew up beside a bridge or a harbor. The "
    "Nile flows through Egypt, the Amazon flows through Brazil, and the Mississippi flows from "
    "north to south through the middle of the United"
)


def _prompt(length):
    ids = torch.randint(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def english_prompt(length):
    """For SmolLM2. After random tokens, rounding alone can move its logits by several percent."""
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(_TEXT, return_tensors="pt").input_ids[:, -length:]
    assert ids.shape[1] == length
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class StepClock:
    """A streamer, which is given the prompt and then each token. It sets `run.step_seconds`."""

    def __init__(self, run):
        self.run, self.times = run, []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        # The first token comes from the pass over the prompt.
        _, first, *rest = self.times
        self.run.step_seconds = (rest[-1] - first) / len(rest)


def _stored_bytes(tensor):
    """A quantized weight is a wrapper around the tensors that hold it."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def generating(make_model, cache, prompt, new_tokens, *, exact=True):
    """Unless its tokens are `exact`, the check is on the logits of the first two."""

    def build(compile_):
        model = make_model().eval()
        model.forward = compile_(model.forward)
        # No token ends the text early.
        model.generation_config.eos_token_id = model.config.eos_token_id = None
        settings = {"cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
        settings |= {} if exact else {"output_logits": True, "return_dict_in_generate": True}

        def run(inputs, count=new_tokens):
            clock = StepClock(run)
            result = model.generate(
                **inputs, **settings, do_sample=False, max_new_tokens=count, streamer=clock
            )
            assert len(clock.times) == 1 + count
            return result if exact else list(result.logits[:2])

        run.reference = run if exact else partial(run, count=2)
        # An embedding table that is not also the output layer is hardly read.
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        read = [weight for weight in model.parameters() if weight is not table or table is head]
        run.bytes_read = new_tokens * sum(map(_stored_bytes, read))
        return run, [((_prompt if exact else english_prompt)(prompt),)]

    return build


def continuing(make_model, is_static, lengths, new_tokens):
    """Steps of decoding alone, from a cache of each length."""

    def build(compile_):
        model, calls = make_model().eval().requires_grad_(False), []
        for length in lengths:
            cache = StaticCache(model.config, length + new_tokens) if is_static else None
            filled = model(**_prompt(length), past_key_values=cache, logits_to_keep=1)
            calls.append((filled.past_key_values,))
        forward = compile_(model.forward)

        def run(filled):
            cache, token = copy.copy(filled), torch.tensor([[1000]])
            cache.layers = [copy.copy(layer) for layer in filled.layers]
            for layer in cache.layers if is_static else ():
                layer.cumulative_length.fill_(layer.keys.shape[2] - new_tokens)
            for _ in range(new_tokens):
                logits = forward(token, past_key_values=cache).logits
                token = logits.argmax(-1)
            return logits

        return run, calls

    return build
