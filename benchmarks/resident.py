"""What moves to and from ``dynaxla.device("cpu")``: ``python -m benchmarks.resident``."""

import copy
import functools
from pathlib import Path

import torch
import transformers
from torch.testing import assert_close

from benchmarks import models
from benchmarks.alone import alone, command, in_turns


def _llama(layers: int, **settings):
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 704}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=4, **sizes, **settings
    )
    return transformers.LlamaForCausalLM(config)


def _moved(stats) -> int:
    return stats.uploaded_bytes + stats.downloaded_bytes


def _stepper(model, forward):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)

    def step(batches):
        for ids in (batch.to(model.device) for batch in batches):
            loss = forward(input_ids=ids, labels=ids).loss / len(batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _peak_of(call) -> int:
    """Of `device_bytes`, which is highest just after an execution."""
    import dynaxla
    from dynaxla.runtime.resident.storage import Storage

    seen, take = [], Storage.take

    def noting(storage, buffer):
        take(storage, buffer)
        seen.append(dynaxla.stats().device_bytes)

    Storage.take = noting
    call()
    Storage.take = take
    return max(seen)


def _saved_bytes(model, forward, ids) -> int:
    """Of what autograd keeps for the backward pass, besides the weights."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(input_ids=ids, labels=ids)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)


@torch.enable_grad()
def _train(layers: int) -> dict:
    import dynaxla

    eager = _llama(layers, use_cache=False)
    model = copy.deepcopy(eager).to(dynaxla.device("cpu"))
    fast = torch.compile(model, backend="dynaxla")
    steps = _stepper(model, fast), _stepper(eager, eager)
    for _ in range(3):
        batches = torch.randint(2048, (2, 4, 64))
        dynaxla.reset_stats()
        assert_close(*(step(batches) for step in steps), rtol=1e-4, atol=0)
    stats = dynaxla.stats()
    peak, accumulating = (_peak_of(functools.partial(steps[0], batches[:n])) for n in (1, 2))
    state = 4 * sum(weight.nbytes for weight in model.parameters())
    needed = state + _saved_bytes(model, fast, batches[0].to(model.device))
    counts = {"executions": stats.executions, "compilations": stats.xla_compiles + stats.disk_hits}
    memory = {"peak / needed": accumulating / needed, "with one micro-batch": peak / needed}
    return counts | {"bytes moved": _moved(stats)} | memory


def step(scratch: Path, tiny: bool) -> dict:
    """A small Llama's warm step: two micro-batches, clipping, AdamW and a schedule."""
    depths = [1] if tiny else [2, 8]
    return {f"{layers} layers": alone(scratch, _train, layers) for layers in depths}


def _decode(tiny: bool) -> dict:
    import dynaxla

    eager, found = _llama(1 if tiny else 2).eval(), {}
    model = copy.deepcopy(eager).to(dynaxla.device("cpu"))
    model.forward = torch.compile(model.forward, backend="dynaxla")
    ids, count = torch.randint(2048, (1, 16)), 4 if tiny else 32
    for cache in ("static", "dynamic"):
        settings = {"cache_implementation": cache, "max_new_tokens": count, "eos_token_id": None}
        for _ in range(2):
            dynaxla.reset_stats()
            tokens = model.generate(ids.to(model.device), **settings, disable_compile=True).cpu()
        found[f"bytes for a token, {cache} cache"] = _moved(dynaxla.stats()) / count
        assert_close(tokens, eager.generate(ids, **settings))
    return found


def token(scratch: Path, tiny: bool) -> dict:
    """The same Llama's `generate`."""
    return alone(scratch, _decode, tiny)


@torch.enable_grad()
def _against_plain(tiny: bool) -> dict:
    import dynaxla

    plain = models.gpt2(n_layer=1, n_embd=16, n_head=2) if tiny else models.small_gpt2()
    model = copy.deepcopy(plain).to(dynaxla.device("cpu"))
    steps = {
        name: _stepper(m, torch.compile(m, backend="dynaxla", options={"kernels": "xla"}))
        for name, m in {"resident": model, "plain": plain}.items()
    }
    batches = torch.randint(50_000, (1, 1 if tiny else 8, 128))
    for _ in range(2):
        assert_close(*(step(batches) for step in steps.values()), rtol=1e-4, atol=0)
    seconds = in_turns(steps, [{"batches": batches}] * 5)
    return {"time / plain tensors'": seconds["resident"] / seconds["plain"]} | seconds


def speed(scratch: Path, tiny: bool) -> dict:
    """GPT-2's step with AdamW at 8x128, against plain tensors with ``kernels="xla"``."""
    return alone(scratch, _against_plain, tiny)


main = command(step, token, speed)

if __name__ == "__main__":
    from benchmarks import resident  # The processes must find the functions under this name.

    resident.main()
