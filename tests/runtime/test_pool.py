"""The pool of memory for XLA's large buffers."""

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import dynaxla
from dynaxla.devices import glibc, pool
from tests.helpers import on_xla

pytestmark = pytest.mark.skipif(pool._pool is None, reason="there is no pool in this process")


@pytest.fixture(autouse=True)
def empty_pool():
    dynaxla.empty_cache()
    yield
    dynaxla.empty_cache()


def is_given_back():
    deadline = time.monotonic() + 30
    while pool._pool.heap.pin and time.monotonic() < deadline:
        time.sleep(0.02)
    return not pool._pool.heap.pin


def faults_of_a_call(fast, x):
    faults = []
    for _ in range(9):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        fast(x)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median(faults)


def resident_megabytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize() >> 20


def test_large_buffers_are_pooled_and_given_back():
    fast, x = on_xla(lambda x: (x * 2).softmax(1) + x), torch.ones(4096, 4096)
    held = [fast(x), fast(x * 2)]
    assert faults_of_a_call(fast, x) < 2000, "a fresh result has 16,384 pages"
    assert [result.unique().tolist() for result in held] == [[1 + 2**-12], [2 + 2**-12]]

    # On a slow machine the pool may have been idle for long enough by now.
    fast(x)
    full = resident_megabytes()
    dynaxla.empty_cache()
    assert resident_megabytes() < full - 60


@pytest.fixture
def impatient(monkeypatch):
    """The pool is looked at every 25 ms, by a thread of its own."""
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.05)
    monkeypatch.setattr(pool, "_pool", pool._Pool(pool._pool.heap))


def test_an_idle_pool_is_given_back(impatient):
    pool.reserve([4 << 20])
    assert pool._pool.heap.pin
    assert is_given_back()


def test_the_pool_serves_a_model_that_is_loaded_later():
    x = torch.ones(3000, 4096)
    assert faults_of_a_call(on_xla(lambda x: x + 1), x) < 2000
    weights = [torch.empty(1 << 18) for _ in range(700)]
    assert faults_of_a_call(on_xla(lambda x: x + 2), x) < 2000
    del weights


@pytest.mark.parametrize("hindrance", ["limit", "heap"])
def test_a_pool_that_cannot_grow_does_not_try_on_every_call(hindrance, monkeypatch):
    heap = pool._pool.heap
    if hindrance == "limit":
        monkeypatch.setenv("DYNAXLA_POOL_SIZE", "1K")
    else:
        monkeypatch.setattr(heap, "grow", lambda wanted: 0)
    walk, walks = heap.in_use, []
    monkeypatch.setattr(heap, "in_use", lambda: walks.append(1) or walk())
    monkeypatch.setattr(pool, "_PAUSE_SECONDS", 60)
    faults_of_a_call(on_xla(lambda x: x + 1), torch.ones(1 << 19))
    assert len(walks) == 1


@contextlib.contextmanager
def limited(kind):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (1 << 45, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["as", "data"])
def test_a_limit_on_addresses_ends_the_pool(kind):
    pool.reserve([4 << 20])
    assert pool._pool.heap.pin
    with limited(kind):
        for _ in range(2):
            pool.reserve([4 << 20])
            assert not pool._pool.heap.pin


def test_a_limit_ends_the_pool_without_another_call(impatient):
    pool.reserve([4 << 20])
    pool._pool.last_used += 1000
    with limited(resource.RLIMIT_AS):
        assert is_given_back()


def asks_for_huge_pages(address):
    is_inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(bound, 16) for bound in first.split("-"))
            is_inside = start <= address < end
        elif is_inside and first == "VmFlags:":
            return "hg" in rest
    return False


@pytest.mark.skipif(not glibc._HUGE_PAGES.exists(), reason="the system has no huge pages")
@pytest.mark.parametrize("setting", ["always", "madvise", "never"])
def test_huge_pages_are_asked_for_only_where_the_system_invites_it(setting, monkeypatch, tmp_path):
    (tmp_path / "enabled").write_text("always madvise never".replace(setting, f"[{setting}]"))
    monkeypatch.setattr(glibc, "_HUGE_PAGES", tmp_path / "enabled")
    pool.reserve([8 << 20])
    address = pool._pool.heap.pin - (1 << 20)
    assert asks_for_huge_pages(address) == (setting == "madvise")
    dynaxla.empty_cache()
    assert not asks_for_huge_pages(address)


def test_results_are_freed_as_they_are_dropped():
    def allocated_megabytes():
        facts = pool._pool.heap._libc.mallinfo2()
        return facts.uordblks + facts.hblkhd >> 20

    fast = on_xla(lambda x: (x.T + 1, x.bfloat16()))
    fast(torch.ones(1024, 1024))
    before = allocated_megabytes()
    results = [fast(torch.ones(1024, 1024)) for _ in range(3)]
    assert allocated_megabytes() - before >= 17
    kept = results[0][0][5]
    del results
    assert 3 <= allocated_megabytes() - before <= 5
    assert kept.eq(2).all()
    del kept
    assert allocated_megabytes() - before <= 1


def test_a_large_result_is_a_tensor_like_any_other():
    def kinds(x):
        return x.T + 1, x > 0, x.to(torch.float8_e4m3fn), torch.complex(x, x)

    fast, x = on_xla(kinds), torch.randn(512, 256)
    for got, want in zip(fast(x), kinds(x), strict=True):
        torch.testing.assert_close(got, want, check_stride=True, rtol=0, atol=0)
        assert got._base is None and got.untyped_storage().nbytes() == want.nbytes
    with torch.device("meta"), torch.inference_mode():
        assert fast(x)[0].equal(x.T + 1)


# Mapped blocks lie below the heap where the stack has no limit.
@pytest.mark.parametrize("address", [0x10000, None], ids=["below the heap", "failure"])
def test_the_heap_stops_growing_when_malloc_goes_elsewhere(address, monkeypatch):
    heap, given, freed = pool._pool.heap, [], []
    with monkeypatch.context() as patch:
        patch.setattr(heap._libc, "malloc", lambda size: given.append(address or 0) or address)
        patch.setattr(heap._libc, "free", freed.append)
        assert (heap.grow(4 << 20), heap.pin) == (0, 0)
    assert freed == given and len(given) == 2


@pytest.mark.parametrize("library", ["libmimalloc.so.2", "libjemalloc.so.2", "libtcmalloc.so.4"])
def test_there_is_no_pool_under_another_allocator(library):
    script = "import runpy, sys; print(runpy.run_path(sys.argv[1])['main_heap']())"
    command = [sys.executable, "-c", script, glibc.__file__]
    environment = os.environ | {"LD_PRELOAD": library}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    if "cannot be preloaded" in done.stderr:
        pytest.skip(f"{library} is not installed")
    assert done.stdout == "None\n"
