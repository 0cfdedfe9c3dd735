"""Would an 8B Llama train on 64 devices? This needs none, and no memory for the model.

python examples/preview_8b.py [--layers 2]
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dynaxla

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
for name, default in {"devices": 64, "layers": 32, "length": 2048}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()

config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=args.layers,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config)
    ids = torch.empty(args.devices, args.length, dtype=torch.long)

device = dynaxla.device("tpu", mesh={"data": args.devices}, preview=True)
fast = torch.compile(dynaxla.shard(model, "auto"), backend="dynaxla")
optimizer = torch.optim.AdamW(model.parameters())


def step(ids):
    fast(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


ids = dynaxla.shard(ids, ("data",))
print(f"{sum(parameter.numel() for parameter in model.parameters()) / 1e9:.2f} billion parameters")
step(ids)  # The first step makes the optimizer's state, which later ones must fit beside.
print(dynaxla.preview(device, step, ids))
