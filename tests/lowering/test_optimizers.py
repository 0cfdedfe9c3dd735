"""Fused optimizers run on XLA."""

import pytest
import torch
from torch.testing import assert_close

import dynaxla
from tests.helpers import on_xla

OPTIMIZERS = [
    (torch.optim.AdamW, {"amsgrad": True}),
    (torch.optim.Adam, {"weight_decay": 0.1, "maximize": True, "lr": torch.tensor(0.05)}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (torch.optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]


@pytest.mark.parametrize("kind, options", OPTIMIZERS)
def test_steps_match_eager(kind, options):
    start = [torch.randn(5, 3), torch.randn(7)]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = [kind(p, **{"lr": 0.1, **options}, fused=True) for p in (ours, theirs)]
    step = torch.compile(optimizers[0].step, backend="dynaxla", options={"fallback": "error"})
    for rate in (0.1, 0.2, 0.3, 0.4, 0.5):
        for group in (o.param_groups[0] for o in optimizers if "lr" not in options):
            group["lr"] = rate
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        optimizers[1].step()
    # Traced, as for any backend, Adam works out its bias correction in float32.
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert dynaxla.stats().executions >= 4 and dynaxla.stats().graphs <= 3


def test_other_backends_keep_torchs_kernel():
    parameter, graphs = torch.nn.Parameter(torch.ones(3)), []
    parameter.grad = torch.ones(3)
    optimizer = torch.optim.AdamW([parameter], fused=True)
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph.code) or graph)()
    assert "fused" not in "".join(graphs) and (parameter < 1).all()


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
