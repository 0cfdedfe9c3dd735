"""One launch of torchrun, with two ranks on gloo over loopback, runs all of ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch was built without it")


@pytest.mark.slow
def test_every_scenario_passes_on_both_ranks(tmp_path):
    from tests.distributed.ranks import SCENARIOS

    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(
        [*launch, *loopback, "-m", "tests.distributed.ranks", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": interface, "DYNAXLA_FALLBACK": "error"},
        timeout=900,
        check=True,
    )
    for name in SCENARIOS:
        outcomes = [(tmp_path / f"{name}-{rank}").read_text() for rank in range(2)]
        if outcomes != ["passed", "passed"]:
            pytest.fail("\n".join([name, *outcomes]), pytrace=False)
