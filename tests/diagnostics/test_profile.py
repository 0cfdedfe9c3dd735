"""The slow op is many times the rest, so that no noise can change the order."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import dynaxla
from dynaxla.compat.xla_profiler import Span, _spans
from dynaxla.diagnostics.attribution import COPY, Attribution
from dynaxla.diagnostics.profiler import Profiler
from dynaxla.runtime import hooks
from tests.helpers import on_xla


def model(x, large):
    y = (x @ x).relu()
    slow = torch.mm(large * y.mean(), large)
    return y.cos().sum() + slow[:, :4].sum() + slow.amax()


def test_it_points_at_the_slow_line_forward_and_backward(tmp_path):
    fast, calls = on_xla(model), []
    x, large = torch.randn(4, 4, requires_grad=True), torch.randn(1200, 1200, requires_grad=True)

    def step():
        calls.append(loss := fast(x, large))
        loss.backward()
        return loss

    assert dynaxla.profile(step).compiled
    torch._dynamo.reset()  # The second profile is of executables from the disk cache.
    step()
    found = dynaxla.profile(step)
    assert (len(calls), dynaxla.stats().disk_hits, found.compiled) == (3, 2, False)
    assert found.result is calls[-1] and not hooks.active
    assert {line.backward for line in found.lines[:2]} == {False, True}
    assert all("slow = torch.mm" in line.source and line.eager_seconds for line in found.lines[:2])
    assert (found.ops[0].op, found.ops[0].in_aten) == ("aten.mm.default", False)
    assert sum(found.shares.values()) == pytest.approx(1)
    assert found.shares["padding"] == found.shares["aten"] == 0
    assert "slow = torch.mm" in str(found).splitlines()[3]
    found.export_chrome_trace(tmp_path / "trace.json")
    traced = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"model/0", "model (backward)/0", "aten.mm.default"} <= {e["name"] for e in traced}


def test_a_loop_on_several_threads_ends_before_the_op_that_reads_it():
    """The thread that finishes the loop runs the dot first, and reports the loop's end last."""

    def event(name, start, end, **stats):
        return SimpleNamespace(name=name, start_ns=start * 1e9, end_ns=end * 1e9, stats=stats)

    caller = [event("loop", 1, 2, hlo_op="loop", _p=7)]
    worker = [
        event("ThreadpoolListener::StartRegion", 1, 1),
        event("dot", 3, 9, hlo_op="dot", _p=8),
        event("end: dot", 9, 9, _c=8),
        event("end: loop", 9, 9, _c=7),
        event("ThreadpoolListener::StopRegion", 9, 9),
    ]
    plane = SimpleNamespace(lines=[SimpleNamespace(events=line) for line in (caller, worker)])
    assert _spans(SimpleNamespace(planes=[plane])) == [Span("loop", 1, 3), Span("dot", 3, 9)]


@torch.library.custom_op("profiled::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_padding_aten_and_a_function_that_is_not_compiled_yet():
    fast = torch.compile(
        lambda x: x.exp(), backend="dynaxla", dynamic=True, options={"buckets": [64]}
    )
    shares = dynaxla.profile(fast, torch.randn(16)).shares
    assert shares["padding"] == pytest.approx(3 * shares["xla"]) and shares["xla"] > 0
    x = torch.ones(3)
    found = dynaxla.profile(lambda x, *, by: twice(x.add_(by)), x, by=1)
    assert x.tolist() == [2, 2, 2] and found.result.tolist() == [4, 4, 4]
    assert found.shares["aten"] > 0
    assert "profiled.twice.default (in ATen)" in str(found)
    with pytest.raises(ZeroDivisionError):
        dynaxla.profile(lambda: fast(x).sum().item() // 0)
    assert not hooks.active


MODULE = """
%fused (p: f32[100]) -> f32[100] {
  %p = f32[100]{0} parameter(0)
  %s = f32[100]{0} sine(%p), metadata={op_name="aten.sin.default#0"}
  ROOT %a = f32[100]{0} add(%s, %p), metadata={op_name="aten.add.Tensor#1"}
}

ENTRY %main (x: f32[100]) -> f32[100] {
  %x = f32[100]{0} parameter(0)
  %f = f32[100]{0} fusion(%x), kind=kLoop, calls=%fused, metadata={op_name="aten.add.Tensor#1"}
  %c = f32[100]{0} copy(%f)
  %nameless = f32[100]{0} negate(%c)
  ROOT %w = (f32[100]{0}, s32[]) while(%nameless), metadata={op_name="higher_order.while_loop#2"}
}
"""


def test_a_kernels_time_goes_to_the_ops_that_it_fuses():
    spans = [Span("w", 0, 100), Span("f", 0, 70), Span("c", 60, 80), Span("nameless", 90, 95)]
    assert Attribution(MODULE).seconds(spans) == pytest.approx({0: 64, 1: 1, COPY: 15, 2: 20})


SCRIPT = """
import torch

@torch.compile(backend="dynaxla")
def model(x, large):
    y = x.cos()
    return y, large @ large

for _ in range(3):
    model(torch.ones(2), torch.ones(800, 800))
"""


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_end_the_profile_that_it_inherits():
    pid, status = os.getpid(), 1
    try:
        with Profiler().active(from_now=True):
            child = os.fork()
        status = 0
    finally:
        if os.getpid() != pid:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_the_command(tmp_path):
    (tmp_path / "slow.py").write_text(SCRIPT)
    words = [sys.executable, "-m", "dynaxla", "run", "--profile", "--trace", "t.json", "slow.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first = done.stderr.partition("slowest op")[2].splitlines()[1]
    assert " 3  aten.mm.default" in first and "slow.py:7: return y, large @ large" in first
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
