"""Real processes on one cache."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, pathlib, sys
import torch, torch._dynamo

LAYER = torch.linspace(0, 0.01, 128 * 128).view(128, 128)

def step(x, w):
    # LAPACK must be initialized even in a process that lowers nothing.
    # So must a kernel of ours be loaded, from the entry alone.
    wide = torch.nn.functional.linear(x.repeat(1, 32), LAYER).mean()
    # And denormals must be kept.
    wide = wide * ((w.detach() * 1e-39).sum() > 0)
    return (x @ w).tanh().sum() * wide + torch.det(w + torch.eye(4))

def work():
    w = torch.full((4, 4), 0.1, requires_grad=True)
    compiled = torch.compile(step, backend="dynaxla", options={"fallback": "error"})
    for rows in (2, 5):
        x = torch.randn(rows, 4)
        grads = [torch.autograd.grad(f(x, w), w) for f in (compiled, step)]
        torch.testing.assert_close(*grads)
    import dynaxla
    traced = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_miss"]
    from dynaxla.kernels import library
    assert library._loaded or not library.best_tile()
    assert sys.argv[1] == "race" or not library._named
    os.write(1, (json.dumps(vars(dynaxla.stats()) | {"traced": traced}) + "\\n").encode())

archive = pathlib.Path("archive")
if sys.argv[1] == "race":
    # Loaded once for all four, which are forked before XLA starts.
    import dynaxla.backend, torch._inductor.lowering
    children = []
    for number in range(4):
        if not (pid := os.fork()):
            work()
            sys.exit()
        children.append(pid)
    sys.exit(any([os.waitpid(pid, 0)[1] for pid in children]))
if sys.argv[1] == "load":
    assert "dynaxla" not in sys.modules
    torch.compiler.load_cache_artifacts(archive.read_bytes())
work()
archive.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


@pytest.mark.slow
def test_racing_then_reusing_then_carrying(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(mode, **environment):
        done = subprocess.run(
            [sys.executable, "program.py", mode],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    racers, _ = run("race")
    assert [r["xla_compiles"] + r["disk_hits"] for r in racers] == [4] * 4
    assert [path.suffix for path in (tmp_path / "dynaxla-cache").iterdir()] == [".dxla"] * 4

    [second], log = run("reuse", TORCH_LOGS="+dynaxla,recompiles")
    assert (second["xla_compiles"], second["disk_hits"], second["traced"]) == (0, 4, 0)
    assert "plan cache: hit" in log and "Recompiling function step" in log
    assert "[__recompiles] dynaxla: the disk cache supplied step/0" in log
    assert "lowered" not in log and "planned" not in log

    folders = {"DYNAXLA_CACHE_DIR": "elsewhere", "TORCHINDUCTOR_CACHE_DIR": "torch-elsewhere"}
    [third], log = run("load", **folders)
    assert (third["xla_compiles"], third["disk_hits"], third["traced"]) == (0, 4, 0)
    assert len(list((tmp_path / "elsewhere").iterdir())) == 4
    assert log == ""
