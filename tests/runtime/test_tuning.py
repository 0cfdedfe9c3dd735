"""`max-autotune` and the user's own flags."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dynaxla
from dynaxla.compat import xla
from dynaxla.compiler import autotune
from tests.helpers import on_xla


def layers(x, kernel, weight):
    y = F.conv2d(x, kernel, padding=1).flatten(2)[None]
    return F.linear(F.scaled_dot_product_attention(y.mT, y.mT, y.mT), weight)


def test_forms_are_measured_once_and_kept_on_disk(monkeypatch):
    inputs = torch.randn(2, 32, 20, 20), torch.randn(32, 32, 3, 3) / 30, torch.randn(300, 32)
    measure, measured = autotune.Autotuner._measure, []

    def slowest_first(self, problem, forms, operands):
        measured.append(problem.split()[0])
        return measure(self, problem, dict(reversed(forms.items())), operands)

    monkeypatch.setattr(autotune.Autotuner, "_measure", slowest_first)
    for scale in (1, 2):
        torch._dynamo.reset()
        autotune._choices.clear()
        fast = torch.compile(
            lambda *a, s=scale: layers(*a) * s, backend="dynaxla", mode="max-autotune"
        )
        assert_close(fast(*inputs), layers(*inputs) * scale, rtol=1e-3, atol=1e-3)
        assert sorted(measured) == ["dot", "dot", "dot"]
    assert dynaxla.stats().xla_compiles == 2 and not dynaxla.stats().fallback_ops


def test_the_users_flags_win_and_are_in_the_key(monkeypatch):
    compile_module, seen = xla.compile_module, []
    monkeypatch.setattr(xla, "compile_module", lambda *a: seen.append(a[2]) or compile_module(*a))
    for given in ({}, {"--xla_allow_excess_precision": "true"}):
        assert on_xla(lambda x: x + 1, xla_flags=given)(torch.ones(1)).item() == 2
    assert [flags["xla_allow_excess_precision"] for flags in seen] == [False, True]
    with pytest.raises(dynaxla.OptionError, match="xla_no_such_flag"):
        on_xla(lambda x: x + 1, xla_flags={"xla_no_such_flag": 1})(torch.ones(1))
