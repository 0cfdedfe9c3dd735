"""A mesh within one process, and a preview of one that is not there."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dynaxla
from tests.helpers import on_xla, slow_except


class Classifier(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        logits = self.down(self.up(x).relu())
        return logits.square().mean(), logits


GLOBS = {"up.weight": ("model", "data"), "down.weight": ("data", "model")}


@pytest.mark.parametrize("how", slow_except(["auto", GLOBS], "auto"))
def test_state_stays_split_from_step_to_step(mesh, how):
    eager, before = Classifier(), dynaxla.stats().device_bytes
    model = dynaxla.shard(copy.deepcopy(eager), how)
    fast, optimizers = on_xla(model), [torch.optim.AdamW(m.parameters()) for m in (eager, model)]
    for rows in (8, 8, 1):
        x = torch.randn(rows, 64)
        for forward, batch, optimizer in zip(
            (eager, fast), (x, dynaxla.shard(x, ("data",))), optimizers, strict=True
        ):
            optimizer.zero_grad()
            forward(batch)[0].backward()
            optimizer.step()
        whole = 4 * sum(weight.nbytes for weight in eager.parameters())
        assert dynaxla.stats().device_bytes - before < 1.1 * whole
    assert_close(model.state_dict(), eager.state_dict(), check_device=False, atol=1e-4, rtol=1e-4)


def test_a_module_on_meta_keeps_its_ties_and_can_be_loaded(mesh):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64, bias=False))
    weight = model[1].weight = model[0].weight
    dynaxla.shard(model, "auto")
    assert model[1].weight is model[0].weight is weight and weight.isnan().all()
    values = torch.randn(64, 32)
    model.load_state_dict(dict.fromkeys(["0.weight", "1.weight"], values))
    assert_close(weight.detach().cpu(), values)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"*.kernel": ("data",)}, "matches no parameter"),
        ({"up.bias": ("rows",)}, "no axis of the mesh"),
        ({"up.weight": (None, "data")}, "size 3 is not divisible by 2"),
    ],
)
def test_a_bad_glob_is_named_and_nothing_moves(mesh, how, message):
    model = Classifier(3)
    with pytest.raises(dynaxla.OptionError, match=message):
        dynaxla.shard(model, how)
    assert all(weight.is_cpu for weight in model.parameters())


def test_a_preview_adds_up_a_step_that_no_machine_here_could_hold():
    device = dynaxla.device("tpu", mesh={"data": 16}, preview=True)
    with torch.device("meta"):
        model, x = Classifier(1 << 15), torch.empty(1 << 20, 1 << 15)
    fast, batch = on_xla(dynaxla.shard(model, "auto")), dynaxla.shard(x, ("data",))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        fast(batch)[0].backward()
        optimizer.step()

    report, weight = dynaxla.preview(device, step), model.up.weight.nbytes
    assert report.held_bytes == pytest.approx((8 * weight + x.nbytes) / 16, rel=0.01)
    # Neither the batch nor the unused logits' gradient is ever whole.
    assert report.held_bytes + weight < report.peak_bytes < x.nbytes
    assert ("all-gather", weight) in [each[:2] for each in report.collectives]
    assert "data=16" in str(report) and "x 8.00 GiB" in str(report)
