"""Real Hugging Face jobs after `dynaxla.optimize`: ``python -m benchmarks.jobs``.

Each starts from empty caches, and fails unless its results are eager's.
"""

import copy
import importlib.util
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch.export import Dim
from torch.testing import assert_close

from benchmarks import models, peers
from benchmarks.alone import alone, command, in_turns, timed
from benchmarks.workloads import masked_tokens

_GREEDY = {"eos_token_id": None, "pad_token_id": 0}


def _pair(model):
    import dynaxla

    return dynaxla.optimize(copy.deepcopy(model), fallback="error"), model


def _counts() -> dict:
    import dynaxla

    dynaxla.wait()
    stats = dynaxla.stats()
    return {"graphs": stats.graphs, "executables": stats.xla_compiles + stats.disk_hits}


def _pretrained(kind, name: str, tiny: bool, **changes):
    layers = {"num_hidden_layers": 1} if tiny else {}
    return kind.from_pretrained(name, dtype=torch.float32, **layers, **changes)


def _chat(tiny: bool) -> dict:
    import dynaxla

    fast, eager = _pair(_pretrained(transformers.AutoModelForCausalLM, models.SMOLLM2, tiny))

    def ask(batch, length, padding=0, model=fast):
        torch.manual_seed(length)
        inputs = masked_tokens(batch, length)
        inputs["attention_mask"][0, :padding] = 0
        return model.generate(**inputs, **_GREEDY, max_new_tokens=16, do_sample=True)

    done = dynaxla.warmup(ask, batch=(1, 8), length=(1, 512))
    found, draw = _counts() | {"warm-up": done.seconds}, random.Random(0).randint
    dynaxla.reset_stats()
    sizes = [(1, 1), (1, 512), *((draw(1, 8), draw(2, 128)) for _ in range(4))]
    calls = [{"batch": b, "length": n, "padding": draw(0, n // 2) * (b > 1)} for b, n in sizes]
    answers = {fast: [], eager: []}
    asking = {m: lambda m=m, **call: answers[m].append(ask(**call, model=m)) for m in answers}
    seconds = in_turns(asking, calls)
    assert_close(answers[fast], answers[eager])
    after = sum(_counts().values())
    return found | {"compilations after": after, "speed / eager": seconds[eager] / seconds[fast]}


def chat(scratch: Path, tiny: bool) -> dict:
    """SmolLM2 samples after prompts of 1 to 512 tokens, in batches of 1 to 8 with left padding."""
    return alone(scratch, _chat, tiny)


def _onnxruntime(model):
    path, example = Path(tempfile.gettempdir(), "model.onnx"), masked_tokens(2, 9)
    peers.export(model, example, path, dynamic_axes={name: [0, 1] for name in example})
    run = peers.load_onnxruntime(str(path))
    return lambda **inputs: run({name: x.numpy() for name, x in inputs.items()})


def _embed(tiny: bool) -> dict:
    fast, eager = _pair(_pretrained(transformers.AutoModel, models.MINILM, tiny))
    draw = random.Random(0).randint
    sizes = [(1, 2), (16, 128), *((draw(1, 16), draw(2, 128)) for _ in range(8 if tiny else 60))]
    calls = [masked_tokens(*size) for size in sizes]
    for inputs in calls:
        assert_close(fast(**inputs)[0], eager(**inputs)[0], rtol=1e-3, atol=1e-4)
    contenders = {"dynaxla": fast, "eager": eager}
    if importlib.util.find_spec("onnxruntime"):
        contenders["ONNX Runtime"] = _onnxruntime(eager)
    _counts()
    seconds = in_turns(contenders, calls)
    ours = seconds.pop("dynaxla")
    return _counts() | {f"speed / {name}": own / ours for name, own in seconds.items()}


def embed(scratch: Path, tiny: bool) -> dict:
    """MiniLM on mixed requests: batches of 1 to 16, and lengths of 2 to 128."""
    return alone(scratch, _embed, tiny)


def _collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def _lora_model(tiny: bool):
    import peft

    # Without dropout, so that the losses can be compared.
    quiet = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    base = _pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", tiny, **quiet)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


@torch.enable_grad()
def _train(tiny: bool, is_optimized: bool) -> dict:
    model, draw = _lora_model(tiny), random.Random(0).randint
    rows = [{"input_ids": torch.randint(1, 2000, (draw(4, 48),))} for _ in range(395 + 21)]
    settings = {"max_steps": 4 if tiny else 200, "logging_steps": 1, "eval_strategy": "epoch"}
    settings |= {"save_strategy": "no", "prediction_loss_only": True, "learning_rate": 1e-3}
    arguments = transformers.TrainingArguments(tempfile.gettempdir(), **settings)
    plain, start = copy.deepcopy(model), time.perf_counter()
    if is_optimized:
        import dynaxla

        dynaxla.optimize(model)
    trainer = transformers.Trainer(model, arguments, _collate, rows[:395], rows[395:])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    found = {"seconds": time.perf_counter() - start}
    logs = trainer.state.log_history
    found["losses"] = [log[key] for log in logs for key in ("loss", "eval_loss") if key in log]
    if is_optimized:
        found |= _counts()
        trained = {
            "dynaxla": trainer,
            "eager": transformers.Trainer(plain, arguments, None, rows, rows),
        }
        steps = {name: _step_of(each) for name, each in trained.items()}
        batches = [{"batch": _collate(rows[at : at + 8])} for at in range(0, 16 if tiny else 80, 8)]
        turns = [in_turns(steps, [batch]) for batch in batches]
        found["warm"] = statistics.median(turn["eager"] / turn["dynaxla"] for turn in turns)
    return found


def _step_of(trainer):
    def step(batch):
        count = batch["labels"].ne(-100).sum()
        trainer.compute_loss(
            trainer.model.train(), dict(batch), num_items_in_batch=count
        ).backward()

    return step


def lora(scratch: Path, tiny: bool) -> dict:
    """200 steps of LoRA on distilgpt2 under Trainer, with a short last batch and evaluation."""
    ours, eager = (alone(scratch, _train, tiny, is_optimized) for is_optimized in (True, False))
    assert_close(ours.pop("losses"), eager["losses"], rtol=1e-3, atol=0)
    warm = {"a warm step's speed / eager": ours.pop("warm")}
    return ours | warm | {"the whole run's speed / eager": eager["seconds"] / ours["seconds"]}


def _transcribe(tiny: bool) -> dict:
    layers = {"encoder_layers": 1, "decoder_layers": 1} if tiny else {}
    kind = transformers.WhisperForConditionalGeneration
    fast, eager = _pair(kind.from_pretrained("openai/whisper-tiny", **layers))
    call = {"input_features": torch.randn(1, 80, 3000) * 0.3}
    call |= {"min_new_tokens": 24, "max_new_tokens": 24}
    assert_close(fast.generate(**call), eager.generate(**call))
    found = _counts()
    seconds = in_turns({"dynaxla": fast.generate, "eager": eager.generate}, [call] * 8)
    return found | {"speed / eager": seconds["eager"] / seconds["dynaxla"]}


def transcribe(scratch: Path, tiny: bool) -> dict:
    """Whisper-tiny makes 24 tokens from 30 s of noise. No op may fall back."""
    return alone(scratch, _transcribe, tiny)


def _export(folder: Path, tiny: bool) -> None:
    import dynaxla

    model = _pretrained(transformers.AutoModel, models.MINILM, tiny)
    axes, example = {0: Dim("batch", max=16), 1: Dim("length", max=128)}, masked_tokens(2, 9)
    keywords = {"dynamic_shapes": dict.fromkeys(example, axes), "kwargs": example}
    dynaxla.export(model, **keywords, buckets={"batch": [16], "length": [128]}).save(folder)
    dynaxla.load(folder)(**example)


def _restart(folder: Path, tiny: bool) -> dict:
    import dynaxla

    inputs, start = masked_tokens(4, 40), time.perf_counter()
    bundle = dynaxla.load(folder)
    first = bundle(**inputs)
    found = {"load to first result": time.perf_counter() - start}
    found["compilations"] = dynaxla.stats().xla_compiles
    fast, eager = _pair(_pretrained(transformers.AutoModel, models.MINILM, tiny))
    assert_close(first.last_hidden_state, eager(**inputs)[0], rtol=1e-3, atol=1e-4)
    draw = random.Random(0).randint
    calls = [masked_tokens(draw(2, 16), draw(2, 128)) for _ in range(4 if tiny else 40)]
    for call in calls:
        timed(fast, **call)
    dynaxla.wait()
    seconds = in_turns({"bundle": bundle, "compiled": fast}, calls)
    return found | {"speed / compiled": seconds["compiled"] / seconds["bundle"]}


def restart(scratch: Path, tiny: bool) -> dict:
    """A new process loads MiniLM's bundle, with a warm cache. It has imported torch, not JAX."""
    alone(scratch, _export, scratch / "bundle", tiny)
    return alone(scratch, _restart, scratch / "bundle", tiny)


main = command(chat, embed, lora, transcribe, restart)

if __name__ == "__main__":
    from benchmarks import jobs  # The processes must find the functions under this name.

    jobs.main()
