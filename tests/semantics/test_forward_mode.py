"""A forward-mode tangent is carried or refused, never dropped."""

import pytest
import torch
from torch.autograd import forward_ad

import dynaxla
from tests.helpers import check, on_xla

X = torch.linspace(-1, 1, 4)


def wave(x):
    return x.sin() * 2


def test_a_dual_input_or_gradient_is_refused():
    compiled, leaf = on_xla(wave), X.clone().requires_grad_()
    compiled(X)
    y = compiled(leaf)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, torch.ones(4))
        with pytest.raises(NotImplementedError, match="forward-mode tangent"):
            compiled(dual)
        with pytest.raises(NotImplementedError, match="forward-mode tangent"):
            torch.autograd.grad(y, leaf, dual)
        torch.testing.assert_close(compiled(X), wave(X))
    assert dynaxla.stats().executions == 3


def test_jvp_inside_the_compiled_function_runs_in_xla():
    check(lambda x, tangent: torch.func.jvp(wave, (x,), (tangent,)), X, X + 2)
