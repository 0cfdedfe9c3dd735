"""Cross entropy over many classes is fused, with its linear layer where nothing else reads that."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import dynaxla
from tests.helpers import check, latest_executable, on_xla, slow_except, value_and_grads

CLASSES, WIDTH = 1024, 3


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("dynaxla.lowering.rules.cross_entropy._LOGITS_PER_CHUNK", 1)
    monkeypatch.setattr("dynaxla.lowering.rules.cross_entropy._FEWEST_ROWS", 4)


def operands(batch=2, length=7):
    target = torch.randint(CLASSES, (batch, length))
    target[0, 1] = -100
    return (
        torch.randn(batch, length, WIDTH),
        torch.randn(CLASSES, WIDTH),
        torch.randn(CLASSES),
        target,
    )


def flattened(x, w, b, target):
    return F.cross_entropy(F.linear(x, w, b).float().view(-1, CLASSES), target.view(-1))


def shifted(x, w, b, target):
    logits = (x @ w.T)[..., :-1, :].contiguous()
    weights = b.detach().abs()
    return F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), weights, reduction="sum")


def classes_second(x, w, b, target):
    return F.cross_entropy(F.linear(x, w.detach(), b).transpose(1, 2), target)


def spelled_out(x, w, b, target):
    return F.nll_loss(F.linear(x, w).reshape(-1, CLASSES).log_softmax(-1), target.flatten())


def written_between(x, w, b, target):
    x = x * 2
    logits = F.linear(x.detach(), w.detach(), b)
    x += 1
    return F.cross_entropy(logits.view(-1, CLASSES), target.view(-1)) + x.sum()


@pytest.mark.parametrize(
    "loss",
    slow_except(
        [flattened, shifted, classes_second, spelled_out, written_between], flattened, shifted
    ),
)
def test_the_logits_never_exist_whole(loss):
    inputs = operands()
    check(loss, *inputs, grad=True, rtol=1e-4, atol=1e-4)
    text = dynaxla.explain(on_xla(loss), *inputs).stablehlo
    assert f"<4x{CLASSES}xf32>" in text
    assert not [shape for shape in ("14", "12", "2x7", "2x6") if f"<{shape}x{CLASSES}x" in text]


def test_changing_sizes_and_bad_targets():
    def loss(x, w, b, target):
        torch._dynamo.mark_static(w)
        return shifted(x, w, b, target)

    fast = on_xla(loss, dynamic=True)
    for batch, length in ((4, 7), (4, 5), (5, 6)):
        inputs = operands(batch, length)
        got, want = value_and_grads(fast, *inputs), value_and_grads(shifted, *inputs)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
    inputs[3].fill_(-100)
    assert_close(value_and_grads(fast, *inputs), value_and_grads(shifted, *inputs), equal_nan=True)
    inputs[3][1, 1] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        value_and_grads(fast, *inputs)


def test_logits_that_are_returned_or_written():
    def losses(x, w, b, target):
        logits, scaled = F.linear(x, w, b).view(-1, CLASSES), F.linear(x, w).view(-1, CLASSES)
        each = F.cross_entropy(logits, target.view(-1), reduction="none")
        smooth = F.cross_entropy(logits, target.view(-1), label_smoothing=0.1)
        return logits, each, smooth, F.cross_entropy(scaled, target.view(-1)), scaled.div_(2)

    x, w, b, target = operands()
    b[5] = -torch.inf
    check(losses, x, w, b, target, grad=True, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_autocast():
    def mixed(*inputs):
        with torch.autocast("cpu"):
            return flattened(*inputs)

    check(mixed, *operands(), grad=True, rtol=2e-2, atol=1e-2)


SPECIAL = [0.0, math.inf, -math.inf, math.nan]


def with_special_values(inputs, rng):
    """One of them in one operand, and some or all labels ignored."""
    *floats, target = inputs
    if rng.random() < 0.5:
        flat = rng.choice(floats).view(-1)
        flat[rng.choice([0, -1, rng.randrange(len(flat))])] = rng.choice(SPECIAL)
    target[torch.rand(target.shape) < rng.choice([0, 0.5, 0.95, 1])] = -100
    return *floats, target


def returning_logits(x, w, b, target):
    logits = F.linear(x, w, b).flatten(0, 1)
    weights = b.detach().relu()
    return F.cross_entropy(logits, target.flatten(), weights) + logits.detach()[0, 0].isnan()


@pytest.mark.parametrize("loss", [shifted, returning_logits])
def test_zeros_nan_infinities_and_ignored_labels(loss):
    def scaled(scale, *inputs):
        return loss(*inputs) * scale.detach()

    fast, rng = on_xla(scaled), random.Random(0)
    for _ in range(60):
        scale = torch.tensor(rng.choice([1.0, -2.0, *SPECIAL]))
        inputs = scale, *with_special_values(operands(), rng)
        (got, got_grads), (want, want_grads) = (value_and_grads(f, *inputs) for f in (fast, scaled))
        close = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
        assert_close((got, got_grads[1:]), (want, want_grads[1:]), **close)


def test_a_sum_over_a_count_of_no_labels_has_zero_gradients():
    def loss(x, w, b, target):
        total = F.cross_entropy(F.linear(x, w, b).flatten(0, 1), target.flatten(), reduction="sum")
        return total / (target != -100).sum()

    *floats, target = operands()
    _, gradients = value_and_grads(on_xla(loss), *floats, target.fill_(-100))
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.slow
def test_no_rows_and_no_features():
    def losses(x, w, b, target):
        return flattened(x[:0], w, b, target[:0]), flattened(x[..., :0], w[:, :0], b, target)

    check(losses, *operands(), grad=True, rtol=1e-4, atol=1e-4)


def test_log_softmax_before_nll_loss_keeps_its_axis():
    def losses(x, w, b, target):
        return (
            [F.nll_loss(F.linear(x, w).transpose(1, 2).log_softmax(d), target) for d in (-1, 0, 1)],
            [F.nll_loss(F.linear(x[0], w).log_softmax(d), target[0]) for d in (-2, -1)],
        )

    check(losses, *operands(), grad=True, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="too old")
@pytest.mark.parametrize("loss", [shifted, pytest.param(returning_logits, marks=pytest.mark.slow)])
def test_a_gradient_penalty_has_second_derivatives(loss):
    def penalized(x, w, b, target):
        x = x.tanh()
        value = loss(x, w, b, target)
        return value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        check(penalized, *operands(), grad=True, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_forward_mode_inside_the_graph():
    def tangent(x, *others):
        with forward_ad.dual_level():
            loss = flattened(forward_ad.make_dual(x, torch.ones_like(x)), *others)
            return forward_ad.unpack_dual(loss).tangent

    check(tangent, *operands(), rtol=1e-4, atol=1e-4)


def saved_and_peak_bytes(loss, inputs):
    def in_use():
        memory = latest_executable().get_compiled_memory_stats()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    torch._dynamo.reset()
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        value = on_xla(loss)(*inputs)
    forward = in_use()
    value.backward()
    return sum(saved.values()), max(forward, sum(saved.values()) + in_use())


@pytest.mark.parametrize(("parts", "rows"), [(3, 8), (1, 160)])
def test_it_takes_no_more_memory_than_the_plain_form(parts, rows, monkeypatch):
    """A loss in short parts must not keep a gradient of the whole head for each."""

    def loss(xs, w, targets):
        return sum(F.cross_entropy(F.linear(x, w), t) for x, t in zip(xs, targets, strict=True))

    monkeypatch.setattr("dynaxla.lowering.rules.cross_entropy._FEWEST_ROWS", 256)
    xs, w = (torch.randn(s, requires_grad=True) for s in ((parts, rows, 64), (CLASSES, 64)))
    inputs = xs, w, torch.randint(CLASSES, (parts, rows))
    fused = saved_and_peak_bytes(loss, inputs)
    monkeypatch.setattr("dynaxla.frontend.losses._FEWEST_CLASSES", math.inf)
    plain = saved_and_peak_bytes(loss, inputs)
    normalizers = 2 * 4 * parts * rows
    assert fused[0] <= plain[0] + normalizers and fused[1] <= plain[1] + normalizers
