import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

from benchmarks import flops, report
from benchmarks.workloads import select


@pytest.mark.slow
def test_a_row_is_checked_timed_and_saved_although_a_contender_fails(tmp_path, monkeypatch):
    # Without a C++ compiler Inductor fails, and quickly.
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = ["--seconds", "0", "--json", results, "--chart", chart]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "tiny", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "FAILED tiny, inductor" in done.stdout
    [row] = json.loads(results.read_text())["rows"]
    ours = row["contenders"]["dynaxla"]
    assert (ours["rounds"], ours["cold"]["xla_compiles"], ours["cold"]["executions"]) == (3, 1, 1)
    assert ours["cold"]["error"] < 1e-6
    assert row["title"] in [element.text for element in ElementTree.parse(chart).getroot()]


def test_a_failed_row_leaves_no_mean():
    def row(speed):
        ours = {"median": 1 / speed, "quartiles": [1, 1]} if speed else {"failure": "wrong"}
        contenders = {"inductor": {"median": 1, "quartiles": [1, 1]}, "dynaxla": ours}
        names = {"name": "a", "title": "A", "group": "transformers"}
        return names | {"flops": 0, "tokens": 0, "contenders": contenders}

    machine = dict.fromkeys(["cpu", "instructions", "threads"], "")
    machine |= {"versions": {}, "matmul_gflops": {"torch": 1, "xla": 1}}
    whole = report.render({"machine": machine, "rows": [row(2), row(8)]})
    [mean] = [line for line in whole.splitlines() if "Geometric mean" in line]
    assert "4.00" in mean
    assert "mean" not in report.render({"machine": machine, "rows": [row(2), row(8), row(0)]})


def test_rows_are_selected_by_name_or_group():
    assert select(["vit", "convnets"]) == ["vit", "resnet50", "mobilenetv2", "convnext"]
    assert "smollm2-static" in set(select(["smollm2"])) - set(select([]))
    with pytest.raises(LookupError, match="'brt'"):
        select(["brt"])


def test_backward_counts_twice_the_flops_of_forward():
    x, kernel = torch.randn(1, 4, 8, 8).requires_grad_(), torch.randn(4, 1, 3, 3).requires_grad_()
    for fn, forward in [
        (lambda: F.conv2d(x, kernel, groups=4), 2 * 4 * 36 * 9),
        (lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True), 2 * 4 * 8**3),
    ]:
        with flops.counter() as counter:
            fn().sum().backward()
        assert counter.get_total_flops() == 3 * forward
