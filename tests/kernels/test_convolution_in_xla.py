"""Convolution kernels inside executables: what they take, and what they leave to XLA."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dynaxla
from dynaxla.kernels import library
from tests.helpers import check, fails_on_oldest_torch, latest_executable, on_xla, value_and_grads
from tests.kernels.machine import kernels_called, small_integers

pytestmark = pytest.mark.skipif(not library.tiles.runnable(), reason="this CPU has no tile")
EXACT = {"rtol": 0, "atol": 0}


def images(*shape):
    return small_integers(*shape).contiguous(memory_format=torch.channels_last)


def large_results_of_xla(size):
    """The loops of XLA's own that give at least so many elements."""
    entry = latest_executable().hlo_modules()[0].to_string().partition("\nENTRY")[2]
    found = re.findall(r"(\S+) = \w+\[([\d,]+)\]\S* (?:fusion|copy|convolution|dot)\(", entry)
    return [name for name, shape in found if math.prod(map(int, shape.split(","))) >= size]


def test_a_residual_block_is_nothing_but_calls_of_one_kernel():
    def block(x, first, second, shortcut, bias, mean):
        def normalized(y):
            return F.batch_norm(y, mean, torch.full_like(mean, 3), bias, mean, eps=1)

        y = F.relu6(normalized(F.conv2d(F.pad(x, (0, 2, 1, 1)), first, bias)))
        y = (normalized(F.conv2d(y, second, padding=1)) + F.conv2d(x, shortcut, bias)).relu()
        return F.conv2d(y, shortcut) + y

    x, weights = images(2, 16, 15, 15), [small_integers(16, 16, k, k) for k in (3, 3, 1)]
    x[0, 0, 0, 0] = math.nan
    check(block, x, *weights, small_integers(16), small_integers(16), **EXACT)
    assert (len(kernels_called()), len(set(kernels_called()))) == (4, 1)
    assert not large_results_of_xla(x.numel())


@torch.no_grad()
def test_a_frozen_batch_norm_is_applied_in_the_kernel():
    layers = [torch.nn.Conv2d(16, 16, 1), torch.nn.BatchNorm2d(16), torch.nn.ReLU()]
    model, x = torch.nn.Sequential(*layers, torch.nn.Conv2d(16, 16, 1)).eval(), images(2, 16, 9, 9)
    torch.testing.assert_close(on_xla(model, freeze=True)(x), model(x))
    assert len(kernels_called()) == 2 and not large_results_of_xla(x.numel())


@fails_on_oldest_torch("ignores a NaN bound of `clamp` in eager")
def test_ops_that_the_epilogue_cannot_do_keep_their_meaning():
    def layers(x, weight, vector, limit):
        column, [*ys] = vector[:, None, None], (F.conv2d(x, weight + i) for i in range(12))
        return (
            column - ys[0],
            ys[1] + ys[1],
            (ys[2], ys[2].relu()),
            ys[3].clamp(max=-1).relu(),
            ys[4].relu() + column,
            (ys[5] + x) * column,
            ys[6] * x,
            ys[7] + vector,
            torch.maximum(ys[8], limit),
            ys[9].clamp(min=math.nan),
            F.conv2d(F.pad(ys[10].clamp(3, 2), (1, 0), value=1), weight) * limit,
            torch.cond(limit > 0, lambda: ys[11] + 1, lambda: ys[11] - 1, ()) + ys[11].relu(),
        )

    x, weight = images(2, 16, 3, 16), small_integers(16, 16, 1, 1)
    check(layers, x, weight, small_integers(16), torch.tensor(2.0), **EXACT)


def test_training_moves_no_channels_between_layers():
    def network(x, first, second, scale):
        y = F.batch_norm(F.conv2d(x, first, padding=1), None, None, scale, training=True).relu()
        return F.conv2d(F.avg_pool2d(y, 2), second, stride=2)

    weights = [torch.randn(16, 16, 3, 3) / 12 for _ in range(2)]
    args = images(2, 16, 24, 24), *weights, torch.randn(16)
    check(network, *args, grad=True, rtol=1e-4, atol=1e-3)
    assert len(kernels_called()) == 4
    assert not [name for name in large_results_of_xla(args[0].numel()) if "transpose" in name]


@pytest.mark.parametrize("axes", [(0,), (0, 2, 3)], ids=["batch", "batch and space"])
def test_nan_in_the_padding_is_not_read(axes):
    def layers(x, first, depthwise, last):
        # Padding holds zeros on the way in, which this turns into NaN.
        y = F.conv2d(x / x * x, first, stride=2, padding=1)
        y = F.conv2d(y * (x / x)[:, :1, ::2, ::2], depthwise, padding=1, groups=16)
        return F.conv_transpose2d(y, last, stride=2)

    weights = [small_integers(*shape) for shape in ((16, 3, 3, 3), (16, 1, 3, 3), (16, 2, 3, 2))]
    fast = on_xla(layers, buckets=[16])

    def marked(x, *weights):
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(x, axis)
        return fast(x, *weights)

    for size in (5, 10):
        shape = [size + axis if axis in axes else n for axis, n in enumerate((2, 3, 8, 8))]
        x = small_integers(*shape) + 0.5
        got, want = (value_and_grads(f, x, *weights) for f in (marked, layers))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=0.02)
    assert kernels_called() and dynaxla.stats().xla_compiles == 2


@pytest.mark.parametrize("reason", ["option", "float64"])
def test_plain_stablehlo_remains(reason):
    def layers(x, dense, depthwise):
        return F.conv2d(F.conv2d(x, dense, stride=2, padding=1), depthwise, groups=4)

    dtype, options = (
        (torch.float32, {"kernels": "xla"}) if reason == "option" else (torch.float64, {})
    )
    shapes = (2, 3, 9, 8), (4, 3, 3, 3), (4, 1, 2, 2)
    args = [small_integers(*shape, dtype=dtype) for shape in shapes]
    check(layers, *args, grad=True, options=options, rtol=1e-5, atol=1e-4)
    assert not kernels_called()


@st.composite
def calls(draw):
    """A function, the shapes of its input and weight, and whether that has its channels last."""
    rank, is_transposed = draw(st.integers(1, 3)), draw(st.booleans())
    groups, inputs, outputs = draw(
        st.sampled_from(
            [(1, 3, 20), (1, 19, 1), (1, 1, 1), (3, 2, 5), (19, 1, 1), (5, 4, 4), (4, 1, 2)]
        )
    )
    kernel, stride, dilation, padding = (
        [draw(st.integers(low, 3)) for _ in range(rank)] for low in (1, 1, 1, 0)
    )
    arguments = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if is_transposed:
        arguments["output_padding"] = [draw(st.integers(0, step - 1)) for step in stride]
    convolve = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    channels = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    x = draw(st.integers(1, 2)), groups * inputs, *(draw(st.integers(7, 9)) for _ in range(rank))
    order = draw(st.permutations(range(rank + 2)))
    return lambda x, w: convolve(x, w, **arguments), x, (*channels, *kernel), order


@pytest.mark.slow
@settings(max_examples=60)
@given(calls())
def test_any_geometry_and_any_order_of_the_weight(call):
    torch._dynamo.reset()
    convolve, x, weight, order = call
    stored = small_integers(*(weight[axis] for axis in order))
    args = small_integers(*x), stored.permute([order.index(axis) for axis in range(len(order))])
    got = value_and_grads(on_xla(convolve), *args)
    want = value_and_grads(convolve, *(t.double() for t in args))
    assert len(kernels_called()) == 2
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-3, check_dtype=False)
