"""ATen's idle threads make way for XLA's."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from dynaxla.devices import forks, openmp
from tests.helpers import on_xla

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")


@pytest.fixture(autouse=True)
def two_threads():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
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


def test_they_are_not_moved_onto_a_core_to_which_the_caller_has_bound_itself():
    threads, allowed = openmp_threads(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        openmp.pause_for(1.0)
        torch.ones(2**20).exp()
    finally:
        os.sched_setaffinity(0, allowed)
    assert all(os.sched_getaffinity(int(thread)) == allowed for thread in threads)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("imported", ["before the fork", "in the child"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(imported):
    openmp_threads()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            if imported == "in the child":
                forks._IMPORTED_IN = os.getpid()
            openmp.pause_for(1.0)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


BOUND = """
import os, sys, threading
allowed = os.sched_getaffinity(0)
import torch
from dynaxla.compat import xla
from dynaxla.compiler import background
from dynaxla.devices import forks

def tasks():
    return set(map(int, os.listdir("/proc/self/task")))

def cpus_of_xla():
    before = tasks()
    device = xla.make_cpu_client(2).local_devices()[0]
    text = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    xla.compile_module(device, text, {})
    return [os.sched_getaffinity(task) for task in tasks() - before]

# The child of a single thread has lost none, so OpenMP can be paused there.
if not (child := os.fork()):
    os._exit(forks.may_have_lost_threads())
assert os.waitpid(child, 0)[1] == 0

torch.ones(1 << 20).exp()
bound = os.sched_getaffinity(0)
assert bound < allowed
found = cpus_of_xla()
background.submit(lambda: found.append(os.sched_getaffinity(0)))
background.wait()
assert len(found) > 2 and all(cpus == allowed for cpus in found), found
assert os.sched_getaffinity(0) == bound

os.sched_setaffinity(0, chosen := {max(allowed - bound)})
assert all(cpus == chosen for cpus in cpus_of_xla())
assert "TF_CPP_MIN_LOG_LEVEL" not in os.environ
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "variable",
    [
        "OMP_PROC_BIND",
        pytest.param("OMP_PLACES", marks=pytest.mark.slow),
        pytest.param("GOMP_CPU_AFFINITY", marks=pytest.mark.slow),
    ],
)
def test_xla_has_all_of_openmps_places_unless_the_user_binds_it(variable):
    cpus = sorted(os.sched_getaffinity(0))
    values = {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"}
    environment = os.environ | {variable: values.get(variable, " ".join(map(str, cpus)))}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    command = [sys.executable, "-c", BOUND]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
