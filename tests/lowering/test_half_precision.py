"""A number that meets a bfloat16 or float16 tensor is rounded exactly where eager rounds it."""

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from tests.helpers import assert_same, on_xla, slow_except

aten = torch.ops.aten
EXACT = {"rtol": 0, "atol": 0}


def arithmetic(x, y, f):
    """Each of these takes a changing float as an operand."""
    return {
        "sums": (
            x + f,
            f + x,
            x - f,
            f - x,
            torch.rsub(x, f),
            x.add(y, alpha=f),
            x.clone().sub_(f),
        ),
        "products": (x * f, f * x, torch.mul(f, x), x[0] * f, x.addcmul(x, y, value=f)),
        "quotients": (x / f, f / x, torch.div(f, x), x.addcdiv(x, y, value=f)),
        "whole": (x // f, f // x, x % f, f % x, torch.div(f, x, rounding_mode="trunc")),
        "powers": (y**f, f ** (x / 8)),
        "bounds": (x.clamp(-f, f), F.threshold(x, f, 0.3), x == f, x <= f, f < x),
        "slopes": (x.lerp(y, f), F.leaky_relu(x, f), F.elu(x, f)),
        "lists": (torch._foreach_add([x], f), torch._foreach_mul([x], f)),
    }


def others(x, y, f):
    wide, rows = torch.tensor(f), torch.arange(len(x))
    return {
        "tensors": (x * wide, wide * x, x + wide, x / wide, wide / x, x.lerp(y, wide), y**wide),
        "integers": (x + 257, x * 257, x % 2049, 257 - x),
        "special": (x.fmod(f), x.xlogy(f), torch.xlogy(f, y), torch.logit(y / 60, f / 10)),
        "activations": (F.celu(x, f), F.softplus(x, f, 3), F.hardshrink(x, f)),
        "gradients": (aten.threshold_backward(y, x, f), aten.hardtanh_backward(y, x, -f, f)),
        "factors": (torch.addr(x, y[:2], y, beta=f, alpha=f), x.index_add(0, rows, y, alpha=f)),
        "lists": (torch._foreach_lerp([x], [y], f), torch._foreach_add([x], [y], alpha=f)),
    }


def operands(dtype, f):
    """A whole number of vectors: eager's loop over the rest may round in other places."""
    x, y = (torch.logspace(-1, 1.5, 256) * z for z in (torch.randn(256), torch.rand(256) + 0.1))
    x[:4] = torch.tensor([f, -f, 2 * f, 50])
    return x.to(dtype), y.to(dtype), f


@pytest.mark.parametrize(
    "dtype", slow_except([torch.bfloat16, torch.float16], torch.float16), ids=str
)
def test_a_constant_or_changing_number(dtype):
    fast = on_xla(arithmetic)
    for number in (1.7, 0.9, 1.7):
        inputs = operands(dtype, number)
        assert_same(fast(*inputs), arithmetic(*inputs), **EXACT)
    assert dynaxla.stats().graphs == 2


def test_integers_tensors_of_no_axes_and_rarer_ops():
    inputs = operands(torch.bfloat16, 1.7)
    assert_same(on_xla(others)(*inputs), others(*inputs), **EXACT)
