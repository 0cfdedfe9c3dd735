import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import flops, limits, llamacpp, report, resident
from benchmarks.workloads import select
from dynaxla.kernels import tiles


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


def _decoding_row(**contenders):
    timed = {name: {"quartiles": [1, 1], **figures} for name, figures in contenders.items()}
    names = {"name": "a", "title": "A", "group": "smollm2"}
    return names | {"flops": 0, "tokens": 10, "contenders": timed}


_MACHINE = dict.fromkeys(["cpu", "instructions", "threads"], "") | {
    "versions": {},
    "matmul_gflops": {"torch": 50, "xla": 100},
    "read_gigabytes": 20,
}


def test_rates_are_shares_of_the_limits_that_the_results_hold():
    ours = {"median": 1, "bytes_read": 10e9}
    product = _decoding_row(dynaxla={"median": 1}) | {"flops": 80e9, "tokens": 0}
    old = report.render({"machine": _MACHINE, "rows": [product, _decoding_row(dynaxla=ours)]})
    assert "of best matmul" in old and "80 (80%)" in old and "10.0 (50%)" in old

    machine = _MACHINE | {"peak_gflops": {"f32": 200, "bf16": 400}}
    rows = [product | {"arithmetic": name} for name in ("bf16", "i8")]
    rows.append(_decoding_row(dynaxla=ours | {"step_seconds": 1 / 16}))
    new = report.render({"machine": machine, "rows": rows})
    assert "of the peak" in new and "80 (20%)" in new and "80 (40%)" in new and "16.0 (80%)" in new


def test_decoding_is_compared_with_and_without_the_prompt():
    ours, theirs = {"median": 1, "step_seconds": 0.08}, {"median": 2, "step_seconds": 0.04}
    row = _decoding_row(dynaxla=ours, **{"llama.cpp Q8_0": theirs})
    lines = report.render({"machine": _MACHINE, "rows": [row]}).splitlines()
    [line] = [line for line in lines if "Q8_0" in line]
    assert [cell.strip() for cell in line.split("|")[-3:-1]] == ["2.00", "0.50"]


@pytest.mark.skipif(not tiles.runnable(), reason="no kernels for this CPU")
def test_the_loops_that_measure_the_limits_are_not_optimized_away():
    # Far more than any one core can do.
    assert 0 < limits.peak_gflops(threads=1, steps=100_000)["f32"] < 1000
    assert 0 < limits.read_gigabytes(threads=1, size=2**23) < 1000


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_1"])
def test_llama_cpp_computes_the_same_model(kind, tmp_path):
    pytest.importorskip("gguf")
    pytest.importorskip("llama_cpp")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.2, tie_word_embeddings=True)
    model, inputs = LlamaForCausalLM(config), {"input_ids": torch.arange(3, 12)[None]}
    llamacpp.write_gguf(model, kind, tmp_path / "model.gguf")
    got = llamacpp.generator(tmp_path / "model.gguf", 2, flash_attention=False)(inputs)

    ids = torch.cat([inputs["input_ids"], got[0].argmax().view(1, 1)], dim=1)
    got, want = torch.stack(got), llamacpp.rounded(model, kind)(ids).logits[0, -2:]
    assert (got - want).norm() < 0.05 * want.norm()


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


@pytest.mark.slow
def test_little_moves_to_and_from_a_resident_device(tmp_path):
    [step] = resident.step(tmp_path, tiny=True).values()
    assert step["bytes moved"] < 10_000 and step["executions"] <= 40 and not step["compilations"]
    assert step["with one micro-batch"] <= 1.15
