"""Split a transformer's weights over four devices, and compare it with eager.

    python examples/tensor_parallel.py [cpu | cuda | tpu]

Without an argument, the devices are four of the CPU. That shows the method, and gains no speed.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dynaxla

# A linear layer's weight is [outputs, inputs]. Splitting the first layer of a pair by its outputs
# and the second by its inputs leaves one all-reduce after attention and one after the MLP.
SHARD = {
    "*.[qkv]_proj.weight": ("model", None),
    "*.o_proj.weight": (None, "model"),
    "*.gate_proj.weight": ("model", None),
    "*.up_proj.weight": ("model", None),
    "*.down_proj.weight": (None, "model"),
}


@torch.no_grad()
def main(device="cpu"):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).eval()
    options = {"device": device, "mesh": {"model": 4}, "shard": SHARD}
    fast = torch.compile(model, backend="dynaxla", options=options)

    for call in ("first", "second"):
        ids = torch.randint(config.vocab_size, (2, 16))
        dynaxla.reset_stats()
        logits, stats = fast(ids).logits, dynaxla.stats()
        torch.testing.assert_close(logits, model(ids).logits, rtol=1e-4, atol=1e-4)
        print(
            f"{call} call matches eager; it uploaded {stats.weight_uploads} weights, "
            f"and {stats.uploaded_bytes:,} bytes in all"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
