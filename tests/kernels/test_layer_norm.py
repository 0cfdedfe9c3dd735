"""Layer norm: the machine code by itself, and inside executables."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import dynaxla
from dynaxla.kernels import layer_norm, library, tiles
from dynaxla.kernels.formats import FORMATS
from dynaxla.kernels.tasks import Rows
from tests.helpers import check, on_xla
from tests.kernels.machine import DTYPES, TILES, kernels_called, run

pytestmark = pytest.mark.skipif(not tiles.runnable(), reason="this CPU has no tile")


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
@pytest.mark.parametrize("name", ["f32", "bf16", "f16"])
def test_true_rows_err_no_more_than_twice_eager(tile, name):
    @settings(max_examples=10)
    @given(st.integers(1, 5), st.integers(4, 40), st.integers(0, 3), st.integers(1, 70))
    def check_one(runs, run_length, gap, steps):
        rows = Rows(runs * run_length, run_length, run_length + gap)
        extent, width = runs * rows.pitch + gap, steps * layer_norm.step_of(tile)
        true, affine = rows.place(torch.arange(rows.true)), torch.randn(2, width)
        x = torch.full((extent, width), math.nan, dtype=DTYPES[name])
        x[true] = (torch.randn(rows.true, width) + 3).to(x.dtype)
        results = [torch.zeros_like(x), *torch.zeros(2, extent, 1)]
        planned = layer_norm.plan(tile, FORMATS[name], rows, extent, width)
        got = run(*planned, [x, *affine, torch.tensor([1e-5])], results)
        eager = torch.native_layer_norm(x[true], [width], *affine, 1e-5)
        exact = torch.native_layer_norm(x[true].double(), [width], *affine.double(), 1e-5)
        assert (got[0][true] - exact[0]).norm() <= 2 * (eager[0] - exact[0]).norm()
        for own, want in zip(got[1:], exact[1:], strict=True):
            assert_close(own[true], want.float())
            assert own.count_nonzero() == rows.true

    check_one()


@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_every_tile_compiles(tile):
    assert b"run_task" in library.generate(layer_norm.LayerNorm(tile, FORMATS["bf16"]))


def test_padded_and_transposed_rows_keep_their_nan():
    def norms(x, weight):
        return F.layer_norm(x, [128], weight), F.layer_norm(x.transpose(0, 1), [128], None, weight)

    fast, weight = on_xla(norms, buckets=[16]), torch.randn(128)
    for batch, length in [(3, 7), (16, 5)]:
        x = torch.randn(batch, length, 128)
        x[1, 2, 3], x[2, 0, 127] = math.nan, math.inf
        torch._dynamo.mark_dynamic(x, [0, 1])
        assert_close(fast(x, weight), norms(x, weight), equal_nan=True)
    assert "layer_norm" in kernels_called()[0] and dynaxla.stats().xla_compiles == 1


def test_gradients():
    arguments = torch.randn(4, 32, 128), torch.randn(128), torch.randn(128)
    check(
        lambda x, *affine: F.layer_norm(x, [128], *affine),
        *arguments,
        grad=True,
        atol=1e-4,
        rtol=1e-5,
    )
