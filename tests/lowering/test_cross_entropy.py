"""Cross entropy over many classes is fused, with its linear layer where nothing else reads that."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dynaxla
from tests.helpers import check, on_xla, slow_except, value_and_grads

CLASSES = 1024


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("dynaxla.lowering.rules.cross_entropy._LOGITS_PER_CHUNK", 1)
    monkeypatch.setattr("dynaxla.lowering.rules.cross_entropy._FEWEST_ROWS", 4)


def operands(batch=2, length=7):
    target = torch.randint(CLASSES, (batch, length))
    target[0, 1] = -100
    return torch.randn(batch, length, 8), torch.randn(CLASSES, 8), torch.randn(CLASSES), target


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
    fast = on_xla(flattened)
    for batch, length in ((2, 7), (3, 5), (3, 6)):
        inputs = operands(batch, length)
        got, want = value_and_grads(fast, *inputs), value_and_grads(flattened, *inputs)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
    inputs[3].fill_(-100)
    assert_close(
        value_and_grads(fast, *inputs), value_and_grads(flattened, *inputs), equal_nan=True
    )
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


def test_autocast():
    def mixed(*inputs):
        with torch.autocast("cpu"):
            return flattened(*inputs)

    check(mixed, *operands(), grad=True, rtol=2e-2, atol=1e-2)
