"""llama.cpp as a peer in decoding, on a GGUF file written from the same Hugging Face weights.

A `kind` is one of GGUF's types. It holds for what torchao quantizes too: every linear layer, the
head included. The embedding table, of which a step reads one row, stays in bfloat16.
"""

import hashlib
import os
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import cached_assets_path

from benchmarks import decoding, models


def _packed(weight: torch.Tensor, kind: str) -> tuple:
    import gguf

    type_ = gguf.GGMLQuantizationType[kind]
    return gguf.quantize(weight.detach().float().numpy(), type_), type_


def _through(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    import gguf

    return torch.from_numpy(gguf.dequantize(*_packed(tensor, kind)))


def rounded(model, kind: str):
    """Make a float32 model round as llama.cpp does, so that eager can check it.

    Beside quantized weights, llama.cpp rounds a product's inputs to 8 bits in groups of 32.
    """
    inputs_kind = "BF16" if kind == "BF16" else "Q8_0"
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(_through(layer.weight, kind))
            layer.register_forward_pre_hook(lambda _, inputs: _through(inputs[0], inputs_kind))
    return model


def _in_rotated_pairs(weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates a head's feature i with i + half; llama.cpp rotates 2i with 2i + 1."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def write_gguf(model, kind: str, path: Path) -> None:
    """For a plain Llama. The file has no tokenizer, for the benchmark passes token ids."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _in_rotated_pairs(weight, config.head_dim)
        own_kind = "F32" if weight.ndim == 1 else "BF16" if "embed_tokens" in name else kind
        data, type_ = _packed(weight, own_kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _cached_gguf(kind: str) -> Path:
    """Beside Hugging Face's downloads. A change to this file writes it anew."""
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = cached_assets_path("dynaxla", models.SMOLLM2, "gguf") / f"{kind}-{digest}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}")
        write_gguf(models.smollm2(), kind, unfinished)
        unfinished.replace(path)
    return path


def generator(path: Path, new_tokens: int, *, flash_attention: bool):
    """Decodes greedily from an empty cache, and gives the logits of the first two tokens."""
    import llama_cpp

    threads = dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
    engine = llama_cpp.Llama(str(path), flash_attn=flash_attention, verbose=False, **threads)
    shape = (engine.n_vocab(),)

    def run(inputs):
        engine.reset()
        tokens, kept, clock = inputs["input_ids"][0].tolist(), [], decoding.StepClock(run)
        for _ in range(new_tokens):
            clock.put(tokens)
            engine.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(engine.ctx, -1), shape)
            tokens = [int(logits.argmax())]
            if len(kept) < 2:
                kept.append(torch.from_numpy(logits.copy()))
        clock.put(tokens)
        clock.end()
        return kept

    return run


def generating(kind: str, prompt: int, new_tokens: int):
    def build(_compile):
        import gguf

        path, inputs = _cached_gguf(kind), decoding.english_prompt(prompt)
        # Which attention is faster depends on the CPU, and a peer runs at its best.
        runs = [generator(path, new_tokens, flash_attention=on) for on in (False, True)]
        run = min(runs, key=lambda f: min(timeit.repeat(partial(f, inputs), number=1, repeat=3)))
        read = [t for t in gguf.GGUFReader(path).tensors if t.name != "token_embd.weight"]
        run.bytes_read = new_tokens * sum(int(tensor.n_bytes) for tensor in read)
        return run, [(inputs,)]

    return build
