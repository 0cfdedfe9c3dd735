"""Two processes with two CPU devices each, over loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
EXAMPLE = ["examples/train_on_mesh.py", "--layers=1", "--save-every=2"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not dist.is_available(), reason="torch was built without it"),
]


@contextlib.contextmanager
def ranks(*arguments, **environment):
    """Not under torchrun, which would end the second process when the first has died."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared = os.environ | LOOPBACK | meeting | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in "01":
            own = shared | environment | {"RANK": rank}
            process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=own, **pipes)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


@pytest.mark.parametrize("victim", [1, 0])
def test_scenarios(victim, tmp_path):
    from tests.distributed.mesh_ranks import SCENARIOS

    with ranks("-m", "tests.distributed.mesh_ranks", tmp_path, VICTIM=str(victim)) as started:
        outputs = [process.communicate(timeout=300)[0] for process in started]
    survivor = outputs[1 - victim]
    assert survivor.count("passed:") == 1 + len(SCENARIOS) * victim, "\n".join(outputs)


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def test_the_example_resumes_on_another_mesh_after_a_process_was_killed(tmp_path):
    from torch.distributed import checkpoint

    from examples import train_on_mesh

    def run(*arguments):
        command = [sys.executable, *arguments, "--steps=8"]
        keywords = {"cwd": ROOT, "env": os.environ | LOOPBACK, "text": True, "timeout": 300}
        return subprocess.check_output(command, **keywords)

    wanted = losses(run(*EXAMPLE, "--platform=eager", f"--folder={tmp_path / 'eager'}"))
    folder, seen = f"--folder={tmp_path / 'mesh'}", ""
    with ranks(*EXAMPLE, folder, "--steps=1000") as (first, second):
        while 4 not in losses(seen):
            seen += (line := first.stdout.readline())
            assert line, seen
        # It is saving now.
        second.send_signal(signal.SIGKILL)
        assert first.wait(timeout=60) > 0
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    resumed = run(*torchrun, *EXAMPLE, folder, "--data=4", "--model=1")
    assert min(losses(resumed)) > 2
    assert losses(seen) | losses(resumed) == pytest.approx(wanted, abs=2e-4)
    shares = re.findall(r"holds (\S+) of the state", resumed)
    assert len(shares) == 2 and max(map(float, shares)) <= 0.6

    def in_plain_torch(name):
        weights = train_on_mesh.make_model(1).state_dict()
        with pytest.warns(UserWarning, match="single process"):
            checkpoint.load({"model": weights}, checkpoint_id=tmp_path / name / "8")
        return weights

    torch.testing.assert_close(in_plain_torch("mesh"), in_plain_torch("eager"), atol=1e-3, rtol=0)
