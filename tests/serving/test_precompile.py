"""torch's own ways to skip Dynamo on a restart."""

import pytest
import torch

import dynaxla
from dynaxla.cache import keys
from tests.helpers import IS_OLDEST_TORCH, assert_same, on_xla, value_and_grads

pytestmark = pytest.mark.skipif(IS_OLDEST_TORCH, reason="precompile is experimental, and changes")


@pytest.fixture(autouse=True)
def globals_stay(monkeypatch):
    """Within one process, an old graph's end would delete the global that a loaded one uses."""
    monkeypatch.setattr(torch._dynamo.utils.CleanupHook, "__call__", lambda self, *args: None)


def project(x, w):
    return (x @ w).sin().sum(0)


def test_a_precompiled_function_trains_without_tracing():
    def counts(*lengths):
        torch._dynamo.reset()
        dynaxla.reset_stats()
        fast = on_xla(project, dynamic=True, buckets={"x[0]": [8]})
        for length in lengths:
            args = torch.randn(length, 3), torch.randn(3, 2)
            assert_same(value_and_grads(fast, *args), value_and_grads(project, *args))
        stats = dynaxla.stats()
        return stats.graphs, stats.xla_compiles, stats.executions

    with torch._dynamo.config.patch(caching_precompile=True):
        assert counts(5) == (1, 2, 2)
        torch.compiler.save_cache_artifacts()
        assert counts(6, 7) == (0, 0, 4)


def test_a_warm_up_covers_the_static_graph_that_precompile_puts_first():
    def start():
        torch._dynamo.reset()
        fast = on_xla(project)
        done = dynaxla.warmup(lambda n: fast(torch.ones(n, 3), weight), n=(2, 9))
        return fast, done

    weight = torch.ones(3, 2)
    with torch._dynamo.config.patch(caching_precompile=True):
        start()
        torch.compiler.save_cache_artifacts()
        fast, done = start()
        dynaxla.reset_stats()
        for n in range(2, 10):
            fast(torch.ones(n, 3), weight)
    stats = dynaxla.stats()
    assert (done.graphs, stats.xla_compiles, stats.disk_hits, stats.executions) == (0, 0, 0, 8)


def test_a_saved_function_loads_only_into_the_build_that_made_it(tmp_path, monkeypatch):
    args, path = (torch.randn(5, 3), torch.randn(3, 2)), tmp_path / "project.pt"
    on_xla(project).aot_compile((args, {})).save_compiled_function(str(path))
    torch._dynamo.reset()
    with path.open("rb") as file:
        assert_same(torch.compiler.load_compiled_function(file)(*args), project(*args))
    assert (dynaxla.stats().graphs, dynaxla.stats().executions) == (1, 1)
    monkeypatch.setattr(keys, "SOURCE", "another")
    with path.open("rb") as file, pytest.raises(dynaxla.DynaxlaError, match="precompiled by"):
        torch.compiler.load_compiled_function(file)
