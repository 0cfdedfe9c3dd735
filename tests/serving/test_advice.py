"""Buckets for one axis, and the names in reports."""

import ast
import functools
import re
import subprocess
import sys
import threading

import pytest
import torch

import dynaxla
from dynaxla.diagnostics import remedies
from tests.helpers import assert_same, on_xla


def passing_on(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return function(self, *args, **kwargs)

    return wrapper


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(384, 1536)

    @passing_on
    def forward(self, tokens, **kwargs):
        return self.layer(tokens)


@torch.no_grad()
def test_the_advised_buckets_save_compilations_and_pad_each_axis_by_itself():
    def serve(**options):
        torch._dynamo.reset()
        fast = on_xla(model, cache=False, **options)
        for batch, length in [(2, 20), (3, 30), (4, 120), (8, 60)]:
            report = dynaxla.explain(fast, x := torch.randn(batch, length, 384))
            assert_same(report.result, model(x))
        [graph] = report.graphs
        assert graph.function == "Encoder.forward"
        return graph.executables

    model = Encoder()
    before = serve()
    advised = ast.literal_eval(before[-1].remedy.partition("options=")[2])
    assert advised["buckets"]["tokens[0]"][-1] >= 8
    assert len(serve(**advised)) < len(before)


def test_other_axes_choose_their_own_buckets(monkeypatch):
    monkeypatch.setenv("DYNAXLA_BUCKETS", '{"x[-1]": [24], "y[0]": [4]}')
    fast = on_xla(lambda x: x.sin(), dynamic=True)
    with pytest.warns(dynaxla.DynaxlaWarning, match=r"names y\[0\].* are x\[0\], x\[1\]"):
        report = dynaxla.explain(fast, torch.ones(3, 5))
    assert sorted(size for s in report.symbols for size in s.sizes) == ["bucket 24", "size 3"]
    for bad in ({"x": [8]}, {"x[0]": []}, {"x[0]": 0}, {1: [8]}, "{oops: 8"):
        with pytest.raises(Exception, match="option 'buckets' must be a dict"):
            on_xla(torch.neg, buckets=bad)(torch.ones(1))


def test_equal_sizes_are_named_once():
    fast = on_xla(lambda cache: [c.sin() for c in cache])
    for length in (36, 37, 3000):
        report = dynaxla.explain(fast, [torch.ones(length) for _ in range(12)])
    last = report.graphs[0].executables[-1]
    assert "axis 0 of cache[0] and" in last.cause
    assert max(map(len, (last.cause, last.remedy, last.sizes))) < 400


ones, dynamo = torch.ones, torch._dynamo


def test_a_value_from_before_a_graph_break_is_not_named_as_an_argument():
    def broken(x):
        return torch.compiler.disable(torch.neg)(x).sin()

    for dynamic, count in [(None, 2), (True, 1)]:
        dynamo.reset()
        dynaxla.reset_stats()
        fast = on_xla(broken, fullgraph=False, dynamic=dynamic)
        [graph] = [dynaxla.explain(fast, ones(n)) for n in (3, 4)][-1].graphs
        assert dynaxla.stats().graphs == count
        assert dynamic or re.fullmatch("this value is made inside.*dynamic=True", graph.remedy)


def test_threads_that_race_for_one_graph_are_told_so():
    """Both have missed Dynamo's cache by the time that either may compile."""
    fast, reports = on_xla(lambda x: x.cos()), []
    threads = [
        threading.Thread(target=lambda: reports.append(dynaxla.explain(fast, ones(3))))
        for _ in range(2)
    ]

    def is_waiting(thread):
        frame = sys._current_frames()[thread.ident]
        return frame.f_code is dynamo.convert_frame.CatchErrorsWrapper.__call__.__code__

    with dynamo.convert_frame.compile_lock:
        for thread in threads:
            thread.start()
            while not is_waiting(thread):
                thread.join(0.01)
    for thread in threads:
        thread.join()
    graphs = {graph.id: graph for report in reports for graph in report.graphs}
    assert graphs["0/1"].trigger == remedies.RACE and "warmup" in graphs["0/1"].remedy


@pytest.mark.slow
def test_a_program_that_never_reaches_dynaxla_is_warned_once():
    script = "import torch\ntorch.compile(torch.nn.ReLU(), backend='dynaxla').extra_repr()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("no graph reached dynaxla") == 1
