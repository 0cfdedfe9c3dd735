import dataclasses
import runpy

import pytest
import torch
from torch.nn import functional as F

import dynaxla
from dynaxla.compat import xla
from dynaxla.lowering.table import RULES
from tests.helpers import on_xla


def swap_rule(monkeypatch, name, function):
    monkeypatch.setitem(RULES, name, dataclasses.replace(RULES[name], function=function))


@pytest.fixture
def wrong_cos(monkeypatch):
    swap_rule(monkeypatch, "aten.cos.default", RULES["aten.sin.default"].function)


def chain(x):
    y = x.exp()
    z = y.cos()
    return (z * 2).sum(0)


def test_the_first_op_that_diverges_is_named_with_its_line(wrong_cos):
    with pytest.raises(dynaxla.VerificationError, match=r"aten\.cos.* z = y\.cos\(\)\n.*XLA gives"):
        on_xla(chain, verify=True)(torch.rand(3, 4))


def test_backward_is_verified(wrong_cos):
    y = on_xla(lambda x: x.sin().sum(), verify=True)(torch.rand(3, requires_grad=True))
    with pytest.raises(dynaxla.VerificationError, match=r"aten\.cos"):
        y.backward()


def test_a_fault_after_a_random_draw_is_found(wrong_cos):
    with pytest.raises(dynaxla.VerificationError, match=r"aten\.cos"):
        on_xla(lambda x: F.dropout(x, 0.5).cos(), verify=True)(torch.rand(30))


def test_a_failed_verification_commits_no_write(wrong_cos):
    x = torch.ones(3)
    with pytest.raises(dynaxla.VerificationError):
        on_xla(lambda x: x.cos_(), verify=True)(x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_model_passes_and_gives_the_same_numbers(dtype):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True).to(dtype)
    x, results = torch.randn(2, 5, 16, dtype=dtype), []
    for verify in (False, True):
        torch.manual_seed(0)
        loss = on_xla(model, verify=verify)(x).square().mean()
        results.append((loss, torch.autograd.grad(loss, list(model.parameters())), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def reproduces(folder, message):
    [script] = folder.glob("*.py")
    torch._dynamo.reset()
    with pytest.raises(Exception, match=message):
        runpy.run_path(str(script))
    return script.read_text()


def test_a_divergence_gives_a_script_of_one_op(wrong_cos, tmp_path):
    with pytest.raises(dynaxla.VerificationError, match="This script reproduces it"):
        on_xla(lambda x: x.cos().sqrt(), verify=True, repro_dir=tmp_path)(torch.rand(3))
    assert "sqrt.default" not in reproduces(tmp_path, r"diverges from eager in aten\.cos")


def test_a_script_keeps_the_padding(wrong_cos, tmp_path):
    compiled = on_xla(chain, dynamic=True, buckets=[8], verify=True, repro_dir=tmp_path)
    with pytest.raises(dynaxla.VerificationError):
        compiled(torch.rand(3, 4))
    assert "'buckets': [8]" in reproduces(tmp_path, r"diverges from eager in aten\.cos")


def test_a_rule_that_fails_gives_a_script(monkeypatch, tmp_path):
    def program(x, n):
        values, _ = x.to(torch.float64).add(torch.tensor([1.0, 2, 3, 4])).max(0)
        return values.clamp(max=float("inf")).cos().repeat(n * 2), x.view(x.shape[0] * 2, -1)

    swap_rule(monkeypatch, "aten.cos.default", lambda op, x: 1 / 0)
    with pytest.raises(Exception, match="This script reproduces it"):
        on_xla(program, dynamic=True, repro_dir=tmp_path)(torch.rand(3, 4), 5)
    reproduces(tmp_path, r"could not lower aten\.cos")


def test_a_module_that_xla_rejects_gives_a_script(monkeypatch, tmp_path):
    compile_module = xla.compile_module

    def garbled(device, text, *rest):
        return compile_module(device, text.replace("stablehlo.cosine", "stablehlo.not"), *rest)

    monkeypatch.setattr(xla, "compile_module", garbled)
    with pytest.raises(dynaxla.CompilationError, match=r"(?s)z = y\.cos.*Set DYNAXLA_REPRO_DIR"):
        on_xla(chain)(torch.rand(3, 4))
    with pytest.raises(dynaxla.CompilationError):
        on_xla(chain, repro_dir=tmp_path)(torch.rand(3, 4))
    reproduces(tmp_path, r"XLA could not compile aten\.cos")
