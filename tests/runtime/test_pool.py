"""The pool of memory for XLA's large buffers."""

import platform
import resource
import statistics
import time

import pytest
import torch

import dynaxla
from dynaxla.devices import pool as heap
from tests.helpers import on_xla

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is in glibc's heap")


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


def test_large_buffers_are_pooled_and_given_back(monkeypatch):
    dynaxla.empty_cache()
    fast, x = on_xla(lambda x: (x * 2).softmax(1) + x), torch.ones(4096, 4096)
    held = [fast(x), fast(x * 2)]
    assert faults_of_a_call(fast, x) < 2000, "a fresh result has 16,384 pages"
    assert [result.unique().tolist() for result in held] == [[1 + 2**-12], [2 + 2**-12]]

    # On a slow machine the pool may have been idle for long enough by now.
    fast(x)
    full = resident_megabytes()
    dynaxla.empty_cache()
    assert resident_megabytes() < full - 60

    monkeypatch.setattr(heap, "_IDLE_SECONDS", 0.05)
    fast(x)
    deadline = time.monotonic() + 30
    while heap._pool.pin and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not heap._pool.pin


def test_the_pool_serves_a_model_that_is_loaded_later():
    dynaxla.empty_cache()
    x = torch.ones(3000, 4096)
    assert faults_of_a_call(on_xla(lambda x: x + 1), x) < 2000
    weights = [torch.empty(1 << 18) for _ in range(700)]
    assert faults_of_a_call(on_xla(lambda x: x + 2), x) < 2000
    del weights


@pytest.mark.parametrize("hindrance", ["limit", "heap"])
def test_a_pool_that_cannot_grow_does_not_try_on_every_call(hindrance, monkeypatch):
    dynaxla.empty_cache()
    if hindrance == "limit":
        monkeypatch.setenv("DYNAXLA_POOL_SIZE", "1K")
    else:
        monkeypatch.setattr(heap._pool, "_grow", lambda buffers, missing: None)
    walk, walks = heap._libc.mallinfo2, []
    monkeypatch.setattr(heap._libc, "mallinfo2", lambda: walks.append(1) or walk())
    monkeypatch.setattr(heap, "_PAUSE_SECONDS", 60)
    faults_of_a_call(on_xla(lambda x: x + 1), torch.ones(1 << 19))
    assert len(walks) == 1
    dynaxla.empty_cache()
