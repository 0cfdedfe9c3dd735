"""How long a server's callers wait: ``python -m benchmarks.serving``.

Each contender has a new process, and starts from empty caches unless its name says otherwise.
"""

import functools
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import models
from benchmarks.alone import alone, command, timed
from benchmarks.workloads import masked_tokens

_BACKGROUND = {"backend": "dynaxla", "options": {"compile": "background"}}
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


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
        seconds = timed(fast, **inputs)
        if dynaxla.stats().graphs == graphs:
            calls.append((length, seconds))
    total = time.perf_counter() - start
    dynaxla.wait()
    # Eager's time is smooth in the length, so a sample stands in for a second whole stream.
    sampled = sorted({*sorted(lengths)[::10], min(lengths), max(lengths)})
    eager = [min(timed(model, **masked_tokens(1, n)) for _ in range(2)) for n in sampled]
    ratio, length = max((seconds / np.interp(n, sampled, eager), n) for n, seconds in calls)
    return {"seconds": total, "slowest / eager": ratio, "at length": length} | vars(dynaxla.stats())


def _stream_on_inductor(tiny: bool) -> float:
    model, start = _encoder(models.bert, tiny), time.perf_counter()
    fast = torch.compile(model)
    for length in _lengths(tiny):
        fast(**masked_tokens(1, length))
    return time.perf_counter() - start


def stream(scratch: Path, tiny: bool) -> dict:
    """BERT on 200 lengths from cold, compiled in the background."""
    ours = alone(scratch / "dynaxla", _stream_in_background, tiny)
    inductor = alone(scratch / "inductor", _stream_on_inductor, tiny)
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


def warmup(scratch: Path, tiny: bool) -> dict:
    """A MiniLM-sized BERT on 500 random sizes up to 4x128, after a warm-up."""
    return alone(scratch, _after_warm_up, tiny)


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


def depth(scratch: Path, tiny: bool) -> dict:
    """The passes, lowering and XLA for 30 layers of BERT against 3."""
    return alone(scratch, _own_part, tiny)


main = command(stream, warmup, depth)

if __name__ == "__main__":
    from benchmarks import serving  # The processes must find the functions under this name.

    serving.main()
