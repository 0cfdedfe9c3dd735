"""How long a server's callers wait: ``python -m benchmarks.serving``.

Each contender has a new process, and starts from empty caches unless its name says otherwise.
"""

import functools
import json
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import click
import numpy as np
import torch
import transformers

from benchmarks import models
from benchmarks.measure import process
from benchmarks.workloads import NEW_TOKENS, masked_tokens

_BACKGROUND = {"backend": "dynaxla", "options": {"compile": "background"}}
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def _prepare(caches: Path, checkout: Path | None) -> None:
    caches.mkdir(parents=True, exist_ok=True, mode=0o700)
    os.environ["DYNAXLA_CACHE_DIR"] = str(caches / "dynaxla")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = str(caches)
    if checkout:
        sys.path.insert(0, str(checkout))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)


def _alone(caches: Path, function, *arguments, checkout: Path | None = None):
    with process() as call:
        call(_prepare, caches, checkout)
        return call(function, *arguments)


def _timed(function, *arguments, **keywords) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def _encoder(make, tiny: bool, layers: int = 1):
    config = transformers.BertConfig(num_hidden_layers=layers, **_TINY)
    return (transformers.BertModel(config) if tiny else make()).eval()


def _lengths(tiny: bool) -> list[int]:
    return random.Random(0).choices(range(2, 513), k=20 if tiny else 200)


def _stream_in_background(tiny: bool) -> dict:
    import dynaxla

    model, lengths, calls = _encoder(models.bert, tiny), _lengths(tiny), []
    start, fast = time.perf_counter(), torch.compile(model, **_BACKGROUND)
    for length in lengths:
        graphs, inputs = dynaxla.stats().graphs, masked_tokens(1, length)
        seconds = _timed(fast, **inputs)
        if dynaxla.stats().graphs == graphs:
            calls.append((length, seconds))
    total = time.perf_counter() - start
    dynaxla.wait()
    # Eager's time is smooth in the length, so a sample stands in for a second whole stream.
    sampled = sorted({*sorted(lengths)[::10], min(lengths), max(lengths)})
    eager = [min(_timed(model, **masked_tokens(1, n)) for _ in range(2)) for n in sampled]
    ratio, length = max((seconds / np.interp(n, sampled, eager), n) for n, seconds in calls)
    return {"seconds": total, "slowest / eager": ratio, "at length": length} | vars(dynaxla.stats())


def _stream_on_inductor(tiny: bool) -> float:
    model, start = _encoder(models.bert, tiny), time.perf_counter()
    fast = torch.compile(model)
    for length in _lengths(tiny):
        fast(**masked_tokens(1, length))
    return time.perf_counter() - start


def stream(scratch: Path, tiny: bool, baseline: Path | None) -> dict:
    """BERT on 200 lengths from cold, compiled in the background."""
    ours = _alone(scratch / "dynaxla", _stream_in_background, tiny)
    inductor = _alone(scratch / "inductor", _stream_on_inductor, tiny)
    return {"total / Inductor's": ours["seconds"] / inductor, "Inductor's": inductor} | ours


def _after_warm_up(tiny: bool) -> dict:
    import dynaxla

    fast = torch.compile(_encoder(models.minilm, tiny), backend="dynaxla")

    def call(batch, length):
        fast(**masked_tokens(batch, length))

    done = dynaxla.warmup(call, batch=(1, 4), length=(1, 128))
    dynaxla.reset_stats()
    draw = random.Random(0).randint
    for _ in range(500):
        call(draw(1, 4), draw(1, 128))
    stats = dynaxla.stats()
    return {"compilations after": stats.graphs + stats.xla_compiles + stats.disk_hits} | vars(done)


def warmup(scratch: Path, tiny: bool, baseline: Path | None) -> dict:
    """A MiniLM-sized BERT on 500 random sizes up to 4x128, after a warm-up."""
    return _alone(scratch, _after_warm_up, tiny)


def _compile_decoding(model) -> None:
    """As in docs/serving.md."""
    eager, fast = model.forward, torch.compile(model.forward, **_BACKGROUND)

    @functools.wraps(eager)
    def forward(input_ids, **kwargs):
        return (fast if input_ids.shape[1] == 1 else eager)(input_ids=input_ids, **kwargs)

    model.forward = forward


def _first_generate(tiny: bool, by_recipe: bool) -> float:
    config = transformers.LlamaConfig(num_hidden_layers=1, **_TINY)
    model = (transformers.LlamaForCausalLM(config) if tiny else models.smollm2()).eval()
    start = time.perf_counter()
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    if by_recipe:
        _compile_decoding(model)
        settings |= {"cache_implementation": "static", "max_cache_len": 256}
    else:
        model.forward = torch.compile(model.forward, backend="dynaxla")
    model.generate(**masked_tokens(1, 17), **settings, pad_token_id=0)
    seconds = time.perf_counter() - start
    if by_recipe:
        sys.modules["dynaxla"].wait()
    return seconds


def generate(scratch: Path, tiny: bool, baseline: Path | None) -> dict:
    """SmolLM2's first generate: by the manual's recipe, against a plain torch.compile."""
    found = {}
    for caches in ("empty", "warm"):
        recipe = _alone(scratch / "recipe", _first_generate, tiny, True)
        plain = _alone(scratch / "plain", _first_generate, tiny, False, checkout=baseline)
        found |= {f"{caches}: recipe / plain": recipe / plain, f"{caches}: plain": plain}
    return found


def _own_part(tiny: bool) -> dict:
    import dynaxla
    from dynaxla.passes import pipeline

    run_passes, seconds = pipeline.run, Counter()

    def timed_passes(*arguments):
        start = time.perf_counter()
        plan = run_passes(*arguments)
        seconds[layers] += time.perf_counter() - start
        return plan

    torch.compile(lambda x: (x @ x).softmax(0), backend="dynaxla")(torch.ones(4, 4))
    pipeline.run = timed_passes
    for layers in (3, 30):
        torch._dynamo.reset()
        model = _encoder(functools.partial(models.minilm, layers), tiny, layers // 3)
        [graph] = dynaxla.explain(model, **masked_tokens(1, 32)).graphs
        seconds[layers] += sum(executable.seconds for executable in graph.executables)
    return {"30 layers / 3": seconds[30] / seconds[3], "3 layers": seconds[3]}


def depth(scratch: Path, tiny: bool, baseline: Path | None) -> dict:
    """The passes, lowering and XLA for 30 layers of BERT against 3."""
    return _alone(scratch, _own_part, tiny)


ROWS = {row.__name__: row for row in (stream, warmup, generate, depth)}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice(ROWS))
@click.option("--tiny", is_flag=True, help="Use tiny models, to check that the rows run.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of dynaxla, for the plain generate.",
)
def main(names, tiny, baseline):
    """Measure the rows called NAMES, or all. Each prints a line of JSON; times are in seconds."""
    for name in names or ROWS:
        with tempfile.TemporaryDirectory(prefix="dynaxla-bench-") as scratch:
            click.echo(json.dumps({"row": name} | ROWS[name](Path(scratch), tiny, baseline)))


if __name__ == "__main__":
    from benchmarks import serving  # The processes must find the functions under this name.

    serving.main()
