"""What `dynaxla run` advises can be followed."""

import json
import re
import subprocess
import sys

import pytest
import torch

import dynaxla

PROGRAM = """
import time
import torch

class Encoder(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.05)
        return x

def scaled(x, times):
    return (x @ torch.ones(64, 512)).sin() * times

fast = torch.compile(scaled, backend="dynaxla", PASTED)
for times, rows in enumerate([8, 20, 50, 120, 300, 700], 2):
    fast(Encoder()(torch.ones(rows if times > 3 else 8, 64)), times)
"""


def command(folder, *words):
    done = subprocess.run(
        [sys.executable, "-m", "dynaxla", *words], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_the_last_line_can_be_pasted(tmp_path):
    def run(pasted):
        (tmp_path / "program.py").write_text(PROGRAM.replace("PASTED", pasted))
        output = command(tmp_path, "run", "--report=run.json", "program.py")
        return output, json.loads((tmp_path / "run.json").read_text())

    output, before = run("options={'shapes': 'exact'}")
    assert re.search(r"Encoder \(.*program.py:\d+\) ran in eager", output)
    assert re.match(
        r"1 function, 3 guard sets, 6 executables", command(tmp_path, "guards", "run.json")
    )
    cost = re.search(r"which cost ([\d.]+) s", command(tmp_path, "recompiles", "run.json"))
    assert float(cost[1]) <= before["seconds"]

    pasted = output.splitlines()[-1].partition("add to torch.compile of scaled: ")[2]
    output, after = run(pasted)
    assert "dynamic=True" in pasted and len(after["graphs"]) == 1
    assert "dynamic=True" not in output and "'shapes'" not in output


def test_an_argument_that_came_or_went_is_named():
    def masked(x, mask=None):
        return x.sin() if mask is None else x * mask

    fast, x = torch.compile(masked, backend="dynaxla"), torch.ones(2)
    fast(x, x + 1)
    assert dynaxla.explain(fast, x).graphs[0].remedy.startswith("mask is no longer passed")


def test_a_warm_up_says_first_what_it_needs_and_then_how_far_it_is(capsys):
    fast = torch.compile(torch.sin, backend="dynaxla", options={"buckets": [8, 64]})
    done = dynaxla.warmup(lambda n: fast(torch.ones(n)), n=(1, 64))
    lines = capsys.readouterr().err.splitlines()
    [at] = [at for at, line in enumerate(lines) if f"{done.xla_compiles} executables" in line][:1]
    assert re.search(r"\d+ of \d+", lines[at + 1])
