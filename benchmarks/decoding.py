"""Builders of the rows that generate text."""

import copy

import torch
from transformers import StaticCache


def _prompt(length):
    ids = torch.randint(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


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
        settings = {"cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
        settings |= {"do_sample": False, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        settings |= {} if exact else {"output_logits": True, "return_dict_in_generate": True}

        def run(inputs):
            result = model.generate(**inputs, **settings)
            return result if exact else list(result.logits[:2])

        # An embedding table that is not also the output layer is hardly read.
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        read = [weight for weight in model.parameters() if weight is not table or table is head]
        run.bytes_read = new_tokens * sum(map(_stored_bytes, read))
        return run, [(_prompt(prompt),)]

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
