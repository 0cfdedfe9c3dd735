"""Bundles run in programs that are not ours, in a process that cannot import torch."""

import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.export import Dim
from transformers import AutoModel, BertConfig, BertModel

import dynaxla
from examples import export_embedder, run_bundle_without_torch
from tests.hub import MINILM, pretrained

WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = sys.modules["dynaxla"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def check_without_torch(model, folder, *options):
    mask = torch.tensor([[1] * 11, [1] * 6 + [0] * 5, [1] * 9 + [0] * 2])
    inputs = {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask}
    files = [folder / name for name in ("bundle", "in.npz", "out.npz")]
    np.savez(files[1], **inputs)
    script = run_bundle_without_torch.__file__
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, script, *files, *options], check=True)
    got = [torch.from_numpy(array) for array in np.load(files[2]).values()]
    with torch.no_grad():
        torch.testing.assert_close(got, list(model(**inputs).values()), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_minilm_runs_in_jax(tmp_path, monkeypatch, capsys):
    model = pretrained(AutoModel, MINILM)
    monkeypatch.setattr(sys, "argv", ["export_embedder.py", str(tmp_path / "bundle")])
    export_embedder.main()
    assert float(re.search(r"from eager: (\S+)", capsys.readouterr().out)[1]) < 1e-4
    check_without_torch(model, tmp_path)


@pytest.mark.slow
def test_bert_runs_in_iree(tmp_path):
    for name in ("iree.compiler", "iree.runtime"):
        if not importlib.util.find_spec("iree") or not importlib.util.find_spec(name):
            pytest.skip("needs iree-base-compiler and iree-base-runtime")
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
    model = BertModel(BertConfig(vocab_size=50, initializer_range=0.3, **sizes)).eval()
    example = {name: torch.ones(2, 5, dtype=torch.long) for name in ("input_ids", "attention_mask")}
    shapes = dict.fromkeys(example, (Dim("batch", max=4), Dim("length", max=16)))
    buckets = {"batch": [4], "length": [16]}
    dynaxla.export(model, (), example, dynamic_shapes=shapes, buckets=buckets).save(
        tmp_path / "bundle"
    )
    check_without_torch(model, tmp_path, "--iree")
