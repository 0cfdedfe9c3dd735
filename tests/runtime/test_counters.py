"""Stats, the bound on live executables, and the profiler."""

import gc
import weakref

import torch

import dynaxla
from dynaxla.compiler import executables, records
from tests.helpers import on_xla


def spectrum(x):
    return torch.linalg.eigvals(x + 1).abs() * 2


def test_stats_count_and_reset():
    compiled = torch.compile(spectrum, backend="dynaxla")
    before = dynaxla.stats()
    for _ in range(3):
        compiled(torch.eye(3))
    stats = dynaxla.stats()
    assert (stats.graphs, stats.xla_compiles, stats.disk_hits, stats["executions"]) == (1, 2, 0, 6)
    assert list(stats.fallback_ops.values()) == [3] and "eig" in next(iter(stats.fallback_ops))
    assert before.fallback_ops == {}

    dynaxla.reset_stats()
    assert dynaxla.stats() == before
    compiled(torch.eye(3))
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().executions) == (0, 2)


def test_the_least_recently_used_executable_is_unloaded(monkeypatch):
    monkeypatch.setenv("DYNAXLA_MAX_EXECUTABLES", "3")
    compiled = on_xla(lambda x: x.sum(), dynamic=True, shapes="exact")

    def loads(*lengths):
        dynaxla.reset_stats()
        assert [compiled(torch.ones(n)).item() for n in lengths] == list(lengths)
        assert len(executables._live) <= 3
        return dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits

    assert loads(2, 3, 4, 2, 5) == (4, 0)
    assert loads(2, 4, 5) == (0, 0)
    assert loads(3) == (0, 1)


def test_segments_appear_in_the_profiler():
    compiled = torch.compile(spectrum, backend="dynaxla")
    compiled(torch.eye(3))
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(torch.eye(3)), spectrum(torch.eye(3)))
    names = [event.name for event in profile.events() if event.name.startswith("dynaxla")]
    assert names == ["dynaxla::spectrum/0", "dynaxla::spectrum/1"]


def test_a_record_keeps_no_weights():
    model = torch.nn.Linear(4, 4)
    on_xla(model)(torch.ones(2, 4)).sum().backward()
    record = max(records.live, key=lambda graph: graph.started)
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None and record.calls == 1
