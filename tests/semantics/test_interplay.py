"""Grad modes, graph breaks, fallbacks, custom ops and tensors that XLA cannot take."""

import numpy as np
import pytest
import torch
from torch import nn

import dynaxla
from tests.helpers import assert_same, check, on_xla


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_grad_modes(mode):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.GELU()), torch.randn(2, 4)
    with mode():
        got, want = on_xla(model)(x), model(x)
    assert_same(got, want)
    assert (got.requires_grad, got.is_inference()) == (want.requires_grad, want.is_inference())


def test_training_under_autocast():
    def fn(x, w):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return nn.functional.linear(x, w).softmax(-1)

    check(fn, torch.randn(5, 8), torch.randn(3, 8), grad=True, rtol=1.6e-2, atol=1e-2)


def test_graph_break_with_gradients():
    def fn(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y * 3

    check(fn, torch.rand(4), grad=True, options={"fullgraph": False})
    assert dynaxla.stats().graphs == 2


def test_independent_fallbacks_share_two_segments():
    def fn(x):
        return sum(torch.matrix_exp(x * k).exp() for k in (0.1, 0.2, 0.3)) + x.sum()

    x = torch.randn(3, 3)
    assert_same(on_xla(fn, fallback="allow")(x), fn(x))
    assert dynaxla.stats().executions == 2
    assert dynaxla.stats().fallback_ops == {"aten.linalg_matrix_exp.default": 3}


def test_refused_fallback_names_the_op_and_the_line():
    def fn(x):
        return torch.matrix_exp(x)

    with pytest.raises(
        RuntimeError, match=r"(?s)linalg_matrix_exp.*test_interplay.py:\d+: return torch"
    ):
        on_xla(fn)(torch.eye(2))


calls = []


@torch.library.custom_op("interplay::note", mutates_args=[])
def note(x: torch.Tensor, label: int) -> torch.Tensor:
    calls.append(label)
    return x.clone()


note.register_fake(lambda x, label: torch.empty_like(x))


@torch.library.custom_op("interplay::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    calls.append("double")
    x.mul_(2)


def test_custom_ops_run_in_program_order(functionalize):
    def fn(x):
        first = note(x.sin() + 1, 1)
        y = x + 1
        double_(y[1:])
        return first + note(x, 2) + y

    x = torch.randn(3)
    want = fn(x)
    calls.clear()
    assert_same(on_xla(fn, fallback="allow", functionalize=functionalize)(x), want)
    assert calls == [1, "double", 2]


def test_numpy_code_runs_on_xla():
    def fn(a, b):
        return np.sum(np.tanh(a[:, None] * b), axis=-1) @ np.maximum(a, 0)

    a, b = np.linspace(-1, 1, 5), np.arange(3.0)
    np.testing.assert_allclose(on_xla(fn)(a, b), fn(a, b), rtol=1e-12)
    assert dynaxla.stats().executions == 1


def test_meta_tensors_get_eagers_result():
    got = on_xla(lambda x: x.t().exp(), fallback="allow")(torch.empty(2, 3, device="meta"))
    assert (got.device.type, got.shape, got.stride()) == ("meta", (3, 2), (1, 3))


def test_sparse_tensors_get_eagers_result():
    def fn(sparse, dense):
        return (torch.sparse.mm(sparse, dense * 2) + (dense * 3).to_sparse().to_dense()).relu()

    args = torch.eye(3).to_sparse(), torch.randn(3, 2)
    assert_same(on_xla(fn, fullgraph=False, fallback="allow")(*args), fn(*args))


def test_jagged_tensors_get_eagers_result():
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    assert_same(on_xla(lambda x: x.sin() * 2)(x).values(), (x.sin() * 2).values())


def test_dtype_that_xla_is_not_given_falls_back():
    def fn(x):
        return (x * 2).to(torch.complex32).to(torch.complex64) + 1

    x = torch.randn(4)
    assert_same(on_xla(fn, fallback="allow")(x), fn(x))
    assert dynaxla.stats().fallback_ops == {"aten._to_copy.default": 2}


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4, 3).t(),
        lambda: torch.randn(4).expand(3, 4),
        lambda: torch.randn(6, 9)[::2, 1::2],
        lambda: torch.randn(6).unfold(0, 4, 1),
        lambda: torch.randn(13)[1:].view(3, 4),
        lambda: torch.randn(3, 4, dtype=torch.complex64).conj().imag,
        lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ],
    ids=[
        "transposed",
        "expanded",
        "stepped",
        "overlapping",
        "unaligned",
        "negated",
        "channels last",
    ],
)
def test_input_layouts(make):
    check(lambda x: (x * 2, x.sum(0)), make())


def test_unaligned_input_may_be_overwritten_as_soon_as_the_call_returns():
    fast, x = on_xla(lambda x: x + 1), torch.zeros(1_000_001)[1:]
    for step in range(5):
        got = fast(x)
        x.add_(1)
        assert (got == step + 1).all()
