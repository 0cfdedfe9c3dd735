"""options={"compile": "background"}."""

import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla import pacing
from dynaxla.compat import xla
from dynaxla.runtime import program
from tests.helpers import assert_same, on_xla, value_and_grads


def pool(x):
    return x.softmax(0).sum(1)


def served():
    stats = dynaxla.stats()
    return stats.served_in_aten, stats.served_by_larger_bucket, stats.executions


def test_a_call_runs_in_aten_then_on_a_larger_bucket_then_on_its_own(hold):
    fast = on_xla(pool, dynamic=True, compile="background", buckets={"x[0]": [8, 32]})
    long, short = torch.randn(20, 3), torch.randn(5, 3)
    release = hold()
    report = dynaxla.explain(fast, long)
    assert_same(report.result, pool(long))
    assert "1 call ran in ATen and 0 on a larger bucket; 1 still compiling" in str(report)
    assert not dynaxla.wait(timeout=0)
    release()
    release = hold()
    assert_same(fast(short), pool(short))
    assert served() == (1, 1, 1)
    release()
    assert_same(fast(short), pool(short))
    assert served() == (1, 1, 2)
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().fallback_ops) == (2, {})


def test_random_draws_do_not_depend_on_who_serves_them(hold):
    def draw(x):
        exact = [F.dropout(x.T, 0.3), F.dropout(x.bfloat16(), 0.1), torch.bernoulli(x.sigmoid())]
        exact += [torch.rand_like(x, dtype=t) for t in (torch.float16, torch.float64)]
        exact += [torch.rand(x.shape), x.clone().bernoulli_(0.2)]
        return *exact, torch.randn_like(x), torch.randint(9, x.shape)

    def seeded(function):
        torch.manual_seed(1)
        return *function(x), torch.rand(2)

    x, release = torch.randn(37, 5), hold()
    fast = on_xla(draw, dynamic=True, compile="background", buckets={"x[0]": [64]})
    early = seeded(fast)
    # Only randn and randint needed XLA.
    assert served() == (1, 0, 2)
    release()
    assert_same(early, seeded(fast), rtol=0, atol=0)
    assert served() == (1, 0, 3)


def test_either_pass_of_a_convnet_may_run_in_aten(hold):
    def net(x, w):
        h = F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2)
        return F.conv2d(F.group_norm(h, 2), w).flatten(1)

    args = torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3) / 6
    fast, want = on_xla(net, compile="background"), value_and_grads(net, *args)
    release = hold()
    assert_same(fast(*(a.clone().requires_grad_() for a in args)).detach(), want[0])
    release()
    release = hold()
    for counts in [(2, 0, 1), (2, 0, 3)]:
        torch.testing.assert_close(value_and_grads(fast, *args), want, rtol=1e-4, atol=1e-4)
        assert served() == counts
        release()


def test_a_failure_is_raised_by_the_next_call_and_never_turns_into_aten(monkeypatch):
    def refuse(*args):
        raise RuntimeError("refused")

    def bump(x):
        return x.add_(1).sin()

    fast, x = on_xla(bump, compile="background"), torch.zeros(3)
    with monkeypatch.context() as patch:
        patch.setattr(xla, "compile_module", refuse)
        fast(x)
        assert dynaxla.wait()
        for _ in range(2):
            with pytest.raises(dynaxla.CompilationError, match=r"(?s)x\.add_\(1\).*refused"):
                fast(x)
    assert x.tolist() == [1, 1, 1]
    assert_same(fast(x), torch.full((3,), 2.0).sin())
    assert served() == (1, 0, 1)


REFUSED = {"compile": "background", "xla_flags": {"xla_no_such_flag": True}}


def test_a_failure_is_raised_although_the_sizes_never_repeat():
    fast = on_xla(torch.sin, dynamic=True, shapes="exact", **REFUSED)
    fast(torch.ones(3))
    assert dynaxla.wait()
    with pytest.raises(dynaxla.OptionError, match="xla_no_such_flag"):
        fast(torch.ones(4))


@pytest.mark.parametrize("how", ["blocking", "background"])
def test_one_models_failure_is_not_anothers(how, monkeypatch):
    class Loss(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    monkeypatch.setattr(program, "_NODES_WORTH_PREFETCHING", 1)
    x, bad, good = torch.ones(2, 4), on_xla(Loss(4, 4), **REFUSED), on_xla(Loss(4, 3), compile=how)
    loss = bad(x)
    assert dynaxla.wait()
    for _ in range(2):
        good(x).backward()
        assert dynaxla.wait()
    assert dynaxla.stats().executions >= 2
    for call in (loss.backward, lambda: bad(x)):
        with pytest.raises(dynaxla.OptionError, match="xla_no_such_flag"):
            call()


def test_the_compiler_gives_way_to_calls_and_traces_nothing(hold, monkeypatch):
    pauses, sleep = [], time.sleep

    def pause(seconds):
        pauses.append((threading.current_thread().name, sys.gettrace()))
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", pause)
    release = hold()
    on_xla(pool, compile="background")(torch.ones(3, 4))
    with pacing.right_of_way():
        release()
        on_xla(torch.sin)(torch.ones(3))
    assert dict(pauses)["dynaxla compiler"] is None or threading.gettrace()
    assert threading.current_thread().name not in dict(pauses)


def test_the_backward_pass_of_a_loss_is_compiled_before_it_is_called(monkeypatch):
    monkeypatch.setattr(program, "_NODES_WORTH_PREFETCHING", 1)
    x = torch.randn(4, requires_grad=True)
    loss = on_xla(lambda x: x.sin().sum())(x)
    assert dynaxla.wait() and dynaxla.stats().xla_compiles == 2
    loss.backward()
    assert_same(x.grad, x.detach().cos())
    assert (dynaxla.stats().xla_compiles, served()) == (2, (0, 0, 2))


@pytest.mark.slow
def test_fork_interrupt_and_exit_while_xla_compiles():
    script = """
        import os, signal, sys, threading, warnings, torch, dynaxla
        from dynaxla.compat import xla

        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        compile_module, started = xla.compile_module, threading.Semaphore(0)
        xla.compile_module = lambda *args: started.release() or compile_module(*args)

        def chain(x):
            for n in range(3):
                x = (x + n).softmax(n % 2)
            return x

        options = {"compile": "background", "shapes": "exact"}
        fast = torch.compile(chain, backend="dynaxla", dynamic=True, options=options)
        fast(x := torch.randn(3, 2))
        started.acquire()
        warnings.simplefilter("ignore")
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit(not (dynaxla.wait() and torch.allclose(fast(x), chain(x))))
        status = os.waitpid(child, 0)[1]
        for n in range(4, 100):
            fast(torch.randn(n, 2))
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            dynaxla.wait()
        except KeyboardInterrupt:
            print(status, dynaxla.wait(0))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 False\n", "")
