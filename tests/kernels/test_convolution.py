"""The machine code of convolutions, by itself: against float64, and beside unreadable pages."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dynaxla.kernels import library, tiles
from dynaxla.kernels.convolution import epilogue, forward, weight_gradient
from dynaxla.kernels.convolution.columns import Channels, Columns
from dynaxla.kernels.convolution.weights import Strides
from dynaxla.kernels.convolution.windows import Axis, Geometry
from tests.kernels.machine import TILES, run

every_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
# Each kind of channels may need kernels of its own, which take longer to generate than to test.
QUICK = [Channels(2, 53, 53), Channels(70, 1, 1), Channels(11, 2, 2)]
ANY = (
    st.builds(Channels, st.integers(1, 3), st.integers(1, 70), st.integers(1, 140))
    | st.builds(Channels, st.just(1), st.integers(280, 600), st.integers(1, 20))
    | st.builds(lambda n, k: Channels(n, k, k), st.integers(1, 70), st.sampled_from([1, 2, 4, 8]))
)
every_effort = pytest.mark.parametrize(
    "channels, examples",
    [
        *(pytest.param(st.just(each), 8, id=f"groups of {each.inputs}") for each in QUICK),
        pytest.param(ANY, 120, id="long", marks=pytest.mark.slow),
    ],
)


class Layer(NamedTuple):
    batch: int
    batch_padding: int
    channels: Channels
    axes: list[Axis]

    def geometry(self):
        groups, inputs, outputs = self.channels
        extent = self.batch + self.batch_padding
        return Geometry.of(self.batch, extent, groups * inputs, groups * outputs, self.axes)

    def transposed(self):
        groups, inputs, outputs = self.channels
        axes = [axis.transposed() for axis in self.axes]
        return self._replace(channels=Channels(groups, outputs, inputs), axes=axes)

    def operands(self):
        """The input, the weight and the output's gradient, as torch takes them."""
        groups, inputs, outputs = self.channels
        return (
            torch.randn(self.batch, groups * inputs, *(a.length for a in self.axes)),
            torch.randn(groups * outputs, inputs, *(a.taps for a in self.axes)),
            torch.randn(self.batch, groups * outputs, *(a.out_length for a in self.axes)),
        )

    def eager(self, x, weight, grad):
        """The output, and both gradients."""
        geometry = zip(*((a.stride, -a.origin, a.dilation) for a in self.axes), strict=True)
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        convolve = getattr(F, f"conv{len(self.axes)}d")
        y = convolve(x, weight, None, *geometry, self.channels.groups)
        return y.detach(), *torch.autograd.grad(y, (x, weight), grad)

    def padded(self, x):
        """With its channels last, and NaN in the padding."""
        extents = self.batch + self.batch_padding, *(axis.extent for axis in self.axes)
        buffer = torch.full((*extents, x.shape[1]), torch.nan)
        buffer[tuple(map(slice, x.movedim(1, -1).shape))] = x.movedim(1, -1)
        return buffer


@st.composite
def axes(draw, most_taps, most_outputs):
    taps, padding = draw(st.integers(1, most_taps)), draw(st.integers(0, 3))
    stride, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    span = (taps - 1) * dilation + 1
    length = max(span - 2 * padding, 1) + draw(st.integers(0, most_outputs * stride))
    count = (length + 2 * padding - span) // stride + 1
    extents = (n + draw(st.integers(0, 2)) for n in (length, count))
    return Axis(length, next(extents), count, next(extents), taps, stride, -padding, dilation)


@st.composite
def layers(draw, channels):
    rank, most_taps, most_outputs = draw(
        st.sampled_from([(2, 3, 19), (2, 9, 4), (1, 80, 9), (1, 2, 900), (3, 3, 3)])
    )
    shape = draw(st.lists(axes(most_taps, most_outputs), min_size=rank, max_size=rank))
    return Layer(draw(st.integers(1, 2)), draw(st.integers(0, 2)), draw(channels), shape)


def convolve(tile, layer, x, weight, order, steps=None, bounds=()):
    """`weight` is [groups, outputs, inputs, taps], and is stored with its axes in `order`."""
    layer = layer._replace(axes=[a._replace(out_extent=a.out_length) for a in layer.axes])
    geometry, steps = layer.geometry(), steps or {}
    if Columns.of(tile, layer.channels).narrow_group:
        weight = weight.flatten(0, 1)[None]
    order = order if geometry.phases == 1 or order[-1] != 3 else (0, 3, 2, 1)
    stored = weight.permute(order).contiguous()
    strides = [math.prod(stored.shape[order.index(axis) + 1 :]) for axis in range(4)]
    plan = forward.plan(tile, geometry, layer.channels, Strides(stored.numel(), *strides))
    shape = geometry.batch_extent, *(a.out_length for a in layer.axes), geometry.out_pitch
    others = [steps.get(i, torch.ones(1)) for i in range(len(epilogue.STEPS))]
    recipe = torch.tensor(epilogue.recipe(steps, *bounds))
    [y] = run(*plan, [layer.padded(x), stored, recipe, *others], [torch.full(shape, 1e9)])
    assert not y[layer.batch :].any()
    return y[: layer.batch].movedim(-1, 1)


def all_three(tile, layer, x, weight, grad, order=(0, 1, 2, 3)):
    grouped, back = weight.flatten(2).unflatten(0, (layer.channels.groups, -1)), layer.transposed()
    kernel, sizes = weight_gradient.plan(tile, layer.geometry(), layer.channels)
    unwritten = torch.full((sizes.parts, *weight.shape), 1e9)
    return (
        convolve(tile, layer, x, grouped, order),
        convolve(tile, back, grad, grouped.transpose(1, 2), order),
        run(kernel, sizes, [layer.padded(x), back.padded(grad)], [unwritten])[0].sum(0),
    )


@every_effort
@every_tile
def test_a_convolution_and_its_gradients_round_about_as_eager_does(tile, channels, examples):
    orders = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (3, 2, 0, 1)

    @settings(max_examples=examples)
    @given(layers(channels), st.sampled_from(orders))
    def check(layer, order):
        operands = layer.operands()
        exact = layer.eager(*(x.double() for x in operands))
        squares = layer.eager(*(x.double() ** 2 for x in operands))
        results = all_three(tile, layer, *operands, order), layer.eager(*operands), exact, squares
        for got, eager, want, square in zip(*results, strict=True):
            # Among a few results, eager may be lucky: allow for what rounding a few times does.
            luck = 2**-22 * square.sqrt().norm()
            assert (got - want).norm() <= max(2 * (eager - want).norm(), luck)

    check()


def small_layer(channels, stride=1):
    count = 6 // stride + 1
    return Layer(2, 1, channels, [Axis(9, 9, count, count, 3, stride)] * 2)


@pytest.mark.parametrize("channels", QUICK, ids=str)
@every_tile
def test_what_is_not_finite_meets_zeros_and_stays_in_its_window_and_group(tile, channels):
    layer = small_layer(channels, stride=2)
    x, weight, grad = (t.round() for t in layer.operands())
    x[0, 0, 3, 4], x[1, -1, 8, 8], grad[1, 1, 2, 0] = math.inf, math.nan, -math.inf
    want = layer.eager(x.double(), weight.double(), grad.double())
    got = all_three(tile, layer, x, weight, grad)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("channels", QUICK[:2], ids=str)
@every_tile
def test_each_step_of_the_epilogue_rounds_as_a_separate_op(tile, channels):
    layer = small_layer(channels)
    x, weight, _ = layer.operands()
    x[0, 0, 0, 0] = math.nan
    arguments = tile, layer, x, weight.flatten(2).unflatten(0, (channels.groups, -1)), (0, 1, 2, 3)
    plain = convolve(*arguments).movedim(1, -1)
    for applied, bounds in [(range(5), (-1, 2)), ([0, 4], (0, math.inf)), ([1, 2], (-math.inf, 0))]:
        steps, want = {}, plain
        for i in applied:
            operation, is_per_channel = epilogue.STEPS[i]
            steps[i] = torch.randn(plain.shape[-1:] if is_per_channel else plain.shape)
            want = getattr(torch, operation)(want, steps[i])
        got = convolve(*arguments, steps, bounds).movedim(1, -1)
        torch.testing.assert_close(got, want.clamp(*bounds), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_what_this_cpu_cannot_run_compiles(tile):
    for channels in QUICK[::2] if tile not in tiles.runnable() else []:
        geometry = small_layer(channels).geometry()
        for kernel, _ in (
            forward.plan(tile, geometry, channels, Strides(1, 1, 1, 1, 1)),
            weight_gradient.plan(tile, geometry, channels),
        ):
            assert b"run_task" in library.generate(kernel)
