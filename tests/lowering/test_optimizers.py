"""The steps of `torch.optim` run on XLA, and give eager's parameters and states."""

import math

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import dynaxla
from tests.helpers import fails_on_oldest_torch, on_xla

SLOW_TO_FORGET = {"betas": (0.9, 0.999999)}
FUSED, FOREACH, SCALED = {"fused": True}, {"foreach": True}, {"fused": True, "scaled": True}
OPTIMIZERS = {
    "adamw": (optim.AdamW, SLOW_TO_FORGET),
    "fused adamw": (optim.AdamW, FUSED | SLOW_TO_FORGET | {"amsgrad": True}),
    "fused sgd": (optim.SGD, FUSED | {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "scaled adagrad": (optim.Adagrad, SCALED | {"lr_decay": 0.1, "weight_decay": 0.1}),
}
RARER = {
    "foreach adam": (optim.Adam, FOREACH | {"weight_decay": 0.1, "maximize": True, "eps": 0.0}),
    "scaled adam": (optim.Adam, SCALED | {"weight_decay": 0.1, "lr": torch.tensor(0.05)}),
    "scaled sgd": (optim.SGD, SCALED | {"momentum": 0.5, "dampening": 0.2, "maximize": True}),
    "nadam": (optim.NAdam, SLOW_TO_FORGET),
    "foreach nadam": (optim.NAdam, FOREACH | SLOW_TO_FORGET),
    "radam": (optim.RAdam, SLOW_TO_FORGET),
    "foreach radam": (optim.RAdam, FOREACH | SLOW_TO_FORGET),
    "adamax": (optim.Adamax, {"betas": (0.999999, 0.9)}),
    "foreach adamax": (optim.Adamax, FOREACH | {"betas": (0.999999, 0.9)}),
}
SPECIAL = [0.0, -0.0, 1e-10, 1e19, math.inf, -math.inf, math.nan]


def marks_of(name):
    specialized = fails_on_oldest_torch("traces a graph for each learning rate")
    return [pytest.mark.slow, *[specialized] * (name == "nadam")]


def gradient(x):
    """The special values keep their places, so that the other elements stay finite."""
    grad = torch.randn_like(x)
    if x.ndim == 1 and len(x):
        grad[: len(SPECIAL)] = torch.tensor(SPECIAL)
    return grad


@pytest.mark.parametrize(
    "name", [*OPTIMIZERS, *(pytest.param(name, marks=marks_of(name)) for name in RARER)]
)
def test_steps_match_eager(name):
    """A warm-up starts at a rate of zero, and an embedding's unused rows have no gradient."""
    kind, options = (OPTIMIZERS | RARER)[name]
    options = {"lr": 0.1, **options}
    is_scaled = options.pop("scaled", False)
    start = [torch.randn(12), torch.randn(3, 2).double(), torch.randn(0), torch.randn(())]
    start += [torch.randn(2, 2).bfloat16()] if kind in (optim.Adam, optim.AdamW) else []
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = [kind(parameters, **options) for parameters in (ours, theirs)]
    step = on_xla(optimizers[0].step, fullgraph=False)
    for index, rate in enumerate((0.0, 0.1, 0.2, 0.0, 0.3, 0.4, 0.5)):
        for optimizer in optimizers:
            if isinstance(options["lr"], float):
                optimizer.param_groups[0]["lr"] = rate
            if is_scaled:
                optimizer.grad_scale = torch.tensor(8.0)
                optimizer.found_inf = torch.tensor(float(index == 2))
        for a, b in zip(ours, theirs, strict=True):
            a.grad = gradient(a)
            b.grad = a.grad.clone()
        step()
        optimizers[1].step()
        got, want = (
            [(x, x.grad, optimizer.state[x]) for x in optimizer.param_groups[0]["params"]]
            for optimizer in optimizers
        )
        assert_close(got, want, equal_nan=True)
    assert dynaxla.stats().executions >= 7 and dynaxla.stats().graphs <= 3


@pytest.mark.parametrize("fused", [False, True])
def test_other_backends_keep_torchs_step(fused):
    parameter, graphs = torch.nn.Parameter(torch.ones(3)), []
    parameter.grad = torch.ones(3)
    optimizer = torch.optim.AdamW([parameter], fused=fused)
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph.code) or graph)()
    code = "".join(graphs)
    assert ("exp_avg" in code) != fused and (parameter < 1).all()


def test_the_kernel_itself_with_a_loss_scale():
    def step(tensors, count, scale, found_inf):
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        options |= {
            "amsgrad": True,
            "maximize": False,
            "grad_scale": scale,
            "found_inf": found_inf,
        }
        torch._fused_adamw_(*([x] for x in tensors), [count], **options)

    ours = [torch.rand(9) for _ in range(5)]
    theirs, fast = [x.clone() for x in ours], on_xla(step)
    for found_inf in (0.0, 1.0):
        numbers = list(map(torch.tensor, (3.0, 8.0, found_inf)))
        fast(ours, *numbers)
        step(theirs, *numbers)
        assert_close(ours, theirs)
