"""ATen's idle threads make way for XLA's."""

import os
import sys
import time

import pytest
import torch

from dynaxla.devices import openmp
from tests.helpers import on_xla

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def openmp_threads():
    """Starts them anew, to tell them from all others."""
    openmp.pause_for(1.0)
    before = thread_ids()
    torch.ones(2**20).exp()
    started = thread_ids() - before
    assert started
    return started


def have_ended(threads):
    deadline = time.monotonic() + 10
    while threads & thread_ids() and time.monotonic() < deadline:
        time.sleep(0.01)
    return not threads & thread_ids()


def test_a_long_run_pauses_them_and_eager_starts_them_again():
    fast, x = on_xla(lambda x: x @ x), torch.ones(1024, 1024)
    fast(x)
    threads = openmp_threads()
    product = fast(x)
    assert have_ended(threads)
    assert product.sum() == 2**30
    assert torch.get_num_threads() == 2


def test_a_short_run_leaves_them_alone():
    threads = openmp_threads()
    openmp.pause_for(1e-4)
    torch.ones(2**20).exp()
    assert threads <= thread_ids()
