"""Threads, forks, memory, and a JAX that has settings of its own."""

import gc
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import dynaxla
from dynaxla import locks
from dynaxla.compiler import executables
from tests.helpers import IS_OLDEST_TORCH, on_xla

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_script(source, **environment):
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | {"DYNAXLA_CACHE": "0"} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


# In torch 2.11, racing threads leave `dynamic=True` and `fullgraph=True` set for the whole process.
# The patch resets the first, and there the counters stand in for the second.
@torch._dynamo.config.patch(assume_static_by_default=True)
def test_threads_share_one_compiled_function():
    weight = torch.randn(8, 8)

    def layer(x):
        return (x @ weight).softmax(0)

    compiled = on_xla(layer, fullgraph=not IS_OLDEST_TORCH, dynamic=True, buckets=[16, 64])
    start = threading.Barrier(4)
    compiled(torch.randn(3, 8))

    def work(seed):
        start.wait()
        for step in range(50):
            x = torch.randn(9 + (seed * 17 + step * 5) % 50, 8)
            torch.testing.assert_close(compiled(x), layer(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert dynaxla.stats().executions == 201
    assert dynaxla.stats().xla_compiles <= 3


@pytest.mark.slow
def test_running_out_of_memory_raises_and_the_process_goes_on():
    # A failed malloc moves the thread to another of glibc's heaps, which has no pool.
    run_script("""
import pytest, torch
options = {"shapes": "exact", "fallback": "error"}
compiled = torch.compile(
    lambda x, n: x[0] + torch.arange(n), backend="dynaxla", dynamic=True, options=options
)
with pytest.raises(torch.OutOfMemoryError, match="XLA ran out of memory"):
    compiled(torch.ones(2), 1 << 48)
assert compiled(torch.ones(2), 3).tolist() == [1, 2, 3]
""")


@on_linux
def test_20000_calls_leak_nothing():
    compiled = on_xla(lambda x, index: x.tanh()[index] * 2)
    x, index = torch.ones(64, 64), torch.arange(64)

    def footprint(calls):
        for _ in range(calls):
            compiled(x.clone(), index)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks(), sys.getrefcount(index)

    before, after = footprint(1000), footprint(20_000)
    resident, blocks, references = (b - a for a, b in zip(before, after, strict=True))
    # One leaked tensor a call would be 320 MB.
    assert resident < 4 << 20 and blocks < 1000 and references == 0
    assert dynaxla.stats().executions == 21_000


@on_linux
def test_xla_takes_as_many_threads_as_torch():
    def pool_threads():
        names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
        return sum("XLAEigen" in name for name in names)

    compiled, usual = on_xla(lambda x: x @ x), torch.get_num_threads()
    compiled(torch.eye(8))
    try:
        for count in (usual + 3, usual + 5):
            before = pool_threads()
            torch.set_num_threads(count)
            assert torch.equal(compiled(torch.eye(8)), torch.eye(8))
            assert pool_threads() - before == count
    finally:
        torch.set_num_threads(usual)
    assert "PJRT_NPROC" not in os.environ


FORKS = """
import gc, os, signal, sys, warnings
import torch, dynaxla

warnings.simplefilter("always", dynaxla.DynaxlaWarning)
def layer(x):
    return (x @ x.T).relu().T + 1
compiled = torch.compile(layer, backend="dynaxla")
torch.set_num_threads(2)
# Small integers, so that XLA and ATen agree exactly.
big = torch.randint(4, (400, 400)) * 2.0

# OpenMP has started, and XLA has not: it starts in the worker.
def in_worker(x):
    return compiled(x), dynaxla.stats().executions
loader = torch.utils.data.DataLoader(
    [big] * 3, batch_size=None, collate_fn=in_worker, num_workers=1, timeout=200
)
*_, (result, executions) = loader
torch.testing.assert_close((result, executions), (layer(big), 3))

kept = compiled(big), layer(big)

if not (pid := os.fork()):
    signal.alarm(200)
    dynaxla.reset_stats()
    got = [compiled(big), compiled(big[:7])]
    torch.set_num_threads(1)
    torch.testing.assert_close(got, [layer(big), layer(big[:7])], check_stride=True)
    x = torch.ones(3, requires_grad=True)
    torch.compile(lambda x: (x * x).sum(), backend="dynaxla")(x).backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert dynaxla.stats().executions == 0 and dynaxla.stats().fallback_ops
    del kept, compiled
    torch._dynamo.reset()
    gc.collect()
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
print("--", file=sys.stderr, flush=True)

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return compiled(big)[index]

batches = list(torch.utils.data.DataLoader(Data(), batch_size=1, num_workers=2, timeout=200))
torch.testing.assert_close(torch.cat(batches), kept[1][:4])
compiled(big)
assert dynaxla.stats().executions == 2
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_run_on_xla_until_the_parent_has_and_then_in_aten():
    child, workers = run_script(FORKS).stderr.split("--\n")
    assert child.count("was forked after XLA had started") == 1
    assert workers.count("was forked after XLA had started") == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", [locks.new, locks.reentrant])
def test_a_child_can_take_a_lock_that_another_thread_held_at_the_fork(make):
    lock = make()
    with ThreadPoolExecutor(1) as other:
        other.submit(lock.acquire).result()
        if not (child := os.fork()):
            os._exit(not lock.acquire(blocking=False))
        assert os.waitpid(child, 0)[1] == 0
        assert not lock.acquire(blocking=False)


def test_every_lock_comes_from_dynaxla_locks():
    sources = Path(dynaxla.__file__).parent.rglob("*.py")
    makers = [path.name for path in sources if re.search(r"\bR?Lock\(", path.read_text())]
    assert makers == ["locks.py"]


WITH_JAX = """
import os, signal, warnings
import jax, jax.numpy as jnp, torch, torch._dynamo

def wide(x, n):
    return x + 1e-12, n + 1
def check():
    x, n = torch.ones(2, dtype=torch.float64), torch.tensor([1 << 40])
    got = torch.compile(wide, backend="dynaxla", options={"fallback": "error"})(x, n)
    torch.testing.assert_close(got, wide(x, n), rtol=0, atol=0)

settings, environment = dict(jax.config.values), dict(os.environ)
check()
assert not jax._src.xla_bridge.backends_are_initialized()
assert settings.items() <= jax.config.values.items() and environment == dict(os.environ)

jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3 and jnp.ones(2).dtype == jnp.float32
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_debug_nans", True)
with jax.transfer_guard("disallow_explicit"), jax.default_device(jax.devices("cpu")[2]):
    torch._dynamo.reset()
    check()
    assert torch.compile(torch.log, backend="dynaxla")(-torch.ones(1)).isnan()
assert jax.jit(lambda x: x * 2)(jnp.ones(2)).dtype == jnp.float64
jax.clear_caches()
check()

import dynaxla
assert dynaxla.stats().executions == 4
"""


@pytest.mark.slow
def test_jax_and_its_settings_are_left_alone():
    assert run_script(WITH_JAX).stderr == ""


@on_linux
def test_executables_are_unloaded_before_memory_mappings_run_out(monkeypatch):
    def deep(x):
        for layer in range(8):
            x = (x + layer).softmax(layer % 2).repeat(1, 2)[:, : layer + 2]
        return x

    def code_mappings():
        return sum(" r-x" in line for line in Path("/proc/self/maps").read_text().splitlines())

    monkeypatch.setattr(executables, "_mapping_budget", lambda: 1)
    compiled, counts = on_xla(deep, dynamic=True, shapes="exact"), []
    for rows in (3, 4, 5, 6, 3):
        x = torch.rand(rows, 2)
        torch.testing.assert_close(compiled(x), deep(x))
        counts.append(code_mappings())
    assert counts[-1] <= counts[0]
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (4, 1)
