"""A loaded executable serves smaller sizes, until its padding has paid for a tighter one."""

import threading

import pytest
import torch
from torch.testing import assert_close

import dynaxla
from dynaxla.compiler.build import ExecutableBuilder
from tests.helpers import on_xla


def work(x):
    return (x.sin() * x.cos()).softmax(0).sum(1)


@pytest.fixture
def builders(monkeypatch):
    """The thread of each compilation."""
    threads, build = [], ExecutableBuilder.build

    def noted(self, variant):
        threads.append(threading.current_thread())
        return build(self, variant)

    monkeypatch.setattr(ExecutableBuilder, "build", noted)
    return threads


def call(fast, rows):
    x = torch.randn(rows, 512)
    torch._dynamo.mark_dynamic(x, 0)
    assert_close(fast(x), work(x))


def test_no_call_waits_for_a_tighter_executable(builders):
    fast = on_xla(work)
    for rows in (3000, 3001, 5, 9, 5):
        call(fast, rows)
    dynaxla.wait()
    assert len(builders) == 2 and dynaxla.stats().served_by_larger_bucket >= 3
    for _ in range(200):
        call(fast, 5)
        dynaxla.wait()
    assert builders[2:] and threading.current_thread() not in builders[2:]
    dynaxla.reset_stats()
    call(fast, 5)
    assert dynaxla.stats().served_by_larger_bucket == 0 and len(builders) == 3


def test_a_stated_bucket_is_built_at_once(builders):
    fast = on_xla(work, buckets=[8, 4096])
    for rows in (3000, 3001, 5):
        call(fast, rows)
    dynaxla.wait()
    assert dynaxla.stats().served_by_larger_bucket == 1
    assert builders[-1] is not threading.current_thread()


@pytest.mark.parametrize("compile_", ["blocking", "background"])
def test_timing_chooses_nothing_in_deterministic_mode(builders, compile_):
    fast = on_xla(work, compile=compile_)
    torch.use_deterministic_algorithms(True)
    try:
        for rows in (3000, 3001, 5):
            call(fast, rows)
    finally:
        torch.use_deterministic_algorithms(False)
    assert builders == [threading.current_thread()] * 3
    assert dynaxla.stats().served_by_larger_bucket == dynaxla.stats().served_in_aten == 0


def test_a_slice_of_a_larger_tensor_needs_no_padding_of_its_own():
    fast, whole = on_xla(work, buckets=[8], dynamic=False), torch.full((8, 512), torch.nan)
    for rows in (3, 3, 3, 5):
        x = whole[:rows].normal_()
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(fast(x), work(x))
