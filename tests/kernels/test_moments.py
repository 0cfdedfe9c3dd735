"""The sums of batch and group norm: the machine code by itself, and inside executables."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import dynaxla
from dynaxla.kernels import library, moments, tiles
from tests.helpers import on_xla
from tests.kernels.machine import TILES, kernels_called, run, small_integers

pytestmark = pytest.mark.skipif(not tiles.runnable(), reason="this CPU has no tile")


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
def test_each_block_against_float64(tile):
    @settings(max_examples=10)
    @given(st.integers(1, 700), st.integers(1, 70), st.sampled_from([0, 1, 300]))
    def check(rows, channels, padding):
        x, grad, mean = (small_integers(n, channels) for n in (rows, rows, 1))
        padded = [F.pad(v, (0, 0, 0, padding), value=math.nan) for v in (x, grad)]
        for is_gradient in (False, True):
            kernel, sizes = moments.plan(tile, is_gradient, rows + padding, channels)
            operands = [*padded, mean.repeat(sizes.tasks, 1)] if is_gradient else padded[:1]
            results = torch.full((2, sizes.tasks, channels), math.nan).unbind()
            got = torch.stack(run(kernel, sizes._replace(rows=rows), operands, results), 1)
            for task in range(sizes.tasks):
                a, g = (v[task * sizes.block :][: sizes.block].double() for v in (x, grad))
                terms = [g, g * (a - mean)] if kernel.is_gradient else [a, (a - a.mean(0)) ** 2]
                assert_close(got[task], torch.stack(terms).sum(1).float())

    check()


@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_every_tile_compiles(tile):
    assert b"run_task" in library.generate(moments.Moments(tile, True))


@pytest.mark.parametrize("training", [True, False])
def test_a_padded_batch_errs_no_more_than_twice_eager(training):
    def step(normalize, x, weight, grad):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        torch._dynamo.maybe_mark_dynamic(x, 0)
        mean, variance = torch.full_like(weight, 100), torch.ones_like(weight)
        y = normalize(x, mean, variance, weight, None, training)
        return y, mean, variance, *torch.autograd.grad(y, (x, weight), grad)

    fast = on_xla(F.batch_norm, buckets=[8])
    for batch in (3, 7):
        x, grad = torch.randn(2, batch, 15, 15, 21).movedim(-1, 2)
        x = x + 100
        x[1, 0, 2, 3], x[2, 1, 0, 0] = math.nan, math.inf
        arguments = x, torch.randn(21), grad
        exact = step(F.batch_norm, *(v.double() for v in arguments))
        results = zip(step(fast, *arguments), step(F.batch_norm, *arguments), exact, strict=True)
        for got, eager, want in results:
            assert torch.equal(got.isfinite(), finite := eager.isfinite())
            assert (got - want)[finite].norm() <= 2 * (eager - want)[finite].norm() + 1e-6
    assert "moments_gradient" in kernels_called()[0] and dynaxla.stats().xla_compiles == 2


@pytest.mark.parametrize("side", [16, 23, 30])
def test_group_norm_of_a_padded_batch_errs_no_more_than_twice_eager(side):
    def step(normalize, x, weight, grad):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        torch._dynamo.maybe_mark_dynamic(x, 0)
        y = normalize(x, 4, weight)
        return y, *torch.autograd.grad(y, (x, weight), grad)

    x, grad = torch.randn(2, 3, side, side, 20).movedim(-1, 2)
    arguments = x + torch.arange(20.0).view(20, 1, 1), torch.randn(20), grad
    exact = step(F.group_norm, *(v.double() for v in arguments))
    fast = step(on_xla(F.group_norm, buckets=[8]), *arguments)
    for got, eager, want in zip(fast, step(F.group_norm, *arguments), exact, strict=True):
        assert (got - want).norm() <= 2 * (eager - want).norm() + 1e-6
    assert "moments_gradient" in kernels_called()[0]
