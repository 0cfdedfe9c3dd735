"""Fine-tune distilgpt2 on a resident device, save, and resume.

    python examples/finetune_on_device.py run.pt --steps 4
    python examples/finetune_on_device.py run.pt --steps 8               # goes on from step 4
    python examples/finetune_on_device.py other.pt --platform eager      # the same losses

--platform is "tpu", "cuda" or another PJRT platform. "cpu" is a stand-in that gains no speed.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dynaxla

BATCH, LENGTH = 2, 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--platform", default="cpu")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()

    # It learns its own source. Dropout is off, for the device draws other numbers than eager.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer.encode(Path(__file__).read_text(), truncation=True, max_length=1024)
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH // 4)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()

    device, fast = "cpu", model
    if args.platform != "eager":
        # Only these lines differ from a loop for CUDA.
        device = dynaxla.device(args.platform)
        fast = torch.compile(model.to(device), backend="dynaxla")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    for step in range(schedule.last_epoch + 1, args.steps + 1):
        dynaxla.reset_stats()
        chosen = torch.randint(len(rows), [BATCH], generator=torch.Generator().manual_seed(step))
        ids = rows[chosen].to(device)
        loss = fast(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        value, stats = loss.item(), dynaxla.stats()
        moved = stats.uploaded_bytes + stats.downloaded_bytes
        print(
            f"step {step}: loss {value:.4f}, {stats.executions} executions, {moved:,} bytes moved"
        )

    # Under another name first, so that an interrupted save spoils nothing.
    unfinished = args.checkpoint.with_name(f"{args.checkpoint.name}.unfinished")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(args.checkpoint)


if __name__ == "__main__":
    main()
