"""Train a Llama with data and tensor parallelism, save it in parts, and resume on another mesh.

    torchrun --standalone --nproc-per-node 2 examples/train_on_mesh.py --folder run
    torchrun --standalone --nproc-per-node 2 examples/train_on_mesh.py --folder run --steps 12 \\
        --data 4 --model 1
    python examples/train_on_mesh.py --platform eager --steps 12    # the same losses

The devices are four of the CPU, unless --platform names another. Run it again to resume.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import LlamaConfig, LlamaForCausalLM

import dynaxla

BATCH, LENGTH, WORDS = 8, 32, 512
# Along "model" as in tensor_parallel.py. Along "data" too, as FSDP does, so that no device holds
# what another has.
SHARD = {
    "*.o_proj.weight": ("data", "model"),
    "*.down_proj.weight": ("data", "model"),
    "*_proj.weight": ("model", "data"),
    "*embed_tokens.weight": ("data", "model"),
    "lm_head.weight": ("data", "model"),
}


def make_model(layers):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def batch_for(step):
    """Rows that count upwards."""
    starts = torch.randint(64, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return starts + torch.arange(LENGTH)


def save(model, optimizer, folder):
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)


def resume(model, optimizer, folder):
    """Return the last step that was saved whole. A checkpoint's .metadata is written last."""
    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return step


def train(args, rank, ranks):
    model = fast = make_model(args.layers)
    is_on_mesh = args.platform != "eager"
    if is_on_mesh:
        dynaxla.device(args.platform, mesh={"data": args.data, "model": args.model})
        fast = torch.compile(dynaxla.shard(model, SHARD), backend="dynaxla")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    done = resume(model, optimizer, args.folder) if args.folder else 0
    for step in range(done + 1, args.steps + 1):
        ids = batch_for(step).chunk(ranks)[rank]
        ids = dynaxla.shard(ids, ("data",)) if is_on_mesh else ids
        loss = fast(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        held, value = dynaxla.stats().device_bytes, loss.item()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {value:.4f}", flush=True)
        if args.folder and step % args.save_every == 0:
            save(model, optimizer, args.folder / str(step))
    if is_on_mesh and done < args.steps:
        # Weights, gradients and AdamW's two moments.
        state = 4 * sum(parameter.nbytes for parameter in model.parameters())
        print(f"rank {rank} holds {held / state:.2f} of the state")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--platform", default="cpu")
    parser.add_argument("--folder", type=Path, help="for checkpoints")
    for name, default in {"data": 2, "model": 2, "layers": 2, "steps": 8, "save-every": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        return train(args, 0, 1)
    # Only the checkpoints' plans go through this group. XLA moves the tensors.
    dist.init_process_group("gloo")
    train(args, dist.get_rank(), dist.get_world_size())
    return dist.destroy_process_group()


if __name__ == "__main__":
    main()
