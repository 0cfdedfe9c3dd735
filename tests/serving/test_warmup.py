"""dynaxla.warmup."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import dynaxla
from tests.helpers import assert_same, on_xla


def assert_warm(call, *spans):
    """Every size runs on XLA, from another thread, and nothing is compiled."""
    dynaxla.reset_stats()
    points = list(itertools.product(*spans))
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda point: call(*point), points))
    stats = dynaxla.stats()
    assert (stats.graphs, stats.xla_compiles, stats.disk_hits) == (0, 0, 0)
    assert (stats.served_in_aten, stats.served_by_larger_bucket) == (0, 0)
    assert stats.executions >= len(points)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_two_axes_with_their_ones(dynamic, capsys):
    weight = torch.randn(64, 256)
    fast = on_xla(lambda x: (x @ weight).relu(), dynamic=dynamic, compile="background")

    def call(batch, length):
        return fast(torch.ones(batch, length, 64))

    done = dynaxla.warmup(call, batch=(1, 4), length=(1, 150))
    assert done.calls < 100 and done.xla_compiles == dynaxla.stats().xla_compiles <= 16
    assert f"{done.xla_compiles} of {done.xla_compiles}" in capsys.readouterr().err
    assert_warm(call, range(1, 5), range(1, 151))


def test_branches_on_a_size_are_found():
    def odd_one_out(x):
        if x.shape[0] == 77:
            return x.cos()
        return x.sin() if x.shape[0] % 16 else x.exp()

    fast = on_xla(odd_one_out)
    done = dynaxla.warmup(lambda n: fast(torch.ones(n)), n=(2, 300))
    assert done.calls < 60
    assert_warm(
        lambda n: assert_same(fast(torch.ones(n)), odd_one_out(torch.ones(n))), range(2, 301)
    )


def test_exact_sizes_that_no_line_predicts():
    fast = on_xla(torch.sin, shapes="exact")

    def call(n):
        return fast(torch.ones(-(-n // 8) * 8))

    dynaxla.warmup(call, n=(1, 32))
    assert_warm(call, range(1, 33))


def test_a_training_step():
    fast = on_xla(lambda x: x.sin().sum(), buckets={"x[0]": [8, 40]})

    def step(n):
        fast(torch.ones(n, requires_grad=True)).backward()

    assert dynaxla.warmup(step, n=(2, 40)).xla_compiles == 4
    assert_warm(step, range(2, 41))


@pytest.mark.slow
def test_generate():
    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=2, vocab_size=32, eos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.forward = on_xla(model.forward, dynamic=True)

    def generate(prompt, new):
        ids = torch.ones(1, prompt, dtype=torch.long)
        return model.generate(ids, attention_mask=ids, max_new_tokens=new, pad_token_id=0)

    report = dynaxla.explain(torch.compiler.disable(lambda: generate(5, 3)))
    assert all("generate makes these" in graph.remedy for graph in report.graphs[1:])
    done = dynaxla.warmup(generate, prompt=(2, 300), new=(1, 6))
    assert done.calls < 60
    assert dynaxla.stats().graphs == 2
    assert_warm(generate, [2, 3, 8, 32, 253, 256, 300], [1, 6])


def test_bad_input():
    for span in [(3, 2), (-1, 2), 5, (1, 2, 3), (1.0, 2)]:
        with pytest.raises(ValueError, match="the range of n must"):
            dynaxla.warmup(lambda n: n, n=span)
    with pytest.raises(TypeError, match="cannot pass its ranges"):
        dynaxla.warmup(lambda n: n, length=(1, 2))
    with pytest.raises(ZeroDivisionError, match="made this call with n=0"):
        dynaxla.warmup(lambda n: 1 / n, n=(0, 0))
    with pytest.warns(dynaxla.DynaxlaWarning, match="no graph reached dynaxla"):
        dynaxla.warmup(lambda n: torch.ones(n), n=(1, 9))


@pytest.mark.parametrize("limit", ["recompile_limit", "accumulated_recompile_limit"])
def test_a_warm_up_does_not_use_up_the_recompile_limit(limit, recwarn):
    fast = on_xla(lambda x: x.sin().sum(1))
    check = torch._dynamo.convert_frame.exceeds_recompile_limit
    with torch._dynamo.config.patch({limit: 2}):
        done = dynaxla.warmup(lambda n: fast(torch.ones(2, n)), n=(1, 3))
        assert done.graphs > 2
        fast(torch.ones(2, 3, dtype=torch.float64))
        assert not [w for w in recwarn if w.category is dynaxla.DynaxlaWarning]
        fast(torch.ones(2, 3, dtype=torch.float16))
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            fast(torch.ones(2, 3, dtype=torch.bfloat16))
    assert torch._dynamo.convert_frame.exceeds_recompile_limit is check


def test_threads_that_call_at_once_find_every_graph():
    fast = torch.compile(lambda x: x.softmax(1) + 1, backend="dynaxla")
    dynaxla.warmup(lambda rows, n: fast(torch.ones(rows, n)), rows=(1, 3), n=(1, 3))
    dynaxla.reset_stats()
    inputs = [torch.ones(rows, n) for rows in (1, 2, 3) for n in (1, 2, 3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fast, inputs * 400))
    finally:
        sys.setswitchinterval(interval)
    stats = dynaxla.stats()
    assert (stats.graphs, stats.xla_compiles, stats.executions) == (0, 0, 3600)


@pytest.mark.parametrize("first", ["dynaxla", "dynaxla.warmup", "dynaxla.warmup.grid"])
def test_the_function_keeps_its_name_whenever_its_subpackage_is_imported(first):
    code = f"""
import {first}
assert callable(dynaxla.warmup)
import dynaxla.warmup.grid
from dynaxla.warmup import grid
from dynaxla import warmup
assert callable(warmup) and warmup is dynaxla.warmup
"""
    subprocess.run([sys.executable, "-c", code], check=True)
