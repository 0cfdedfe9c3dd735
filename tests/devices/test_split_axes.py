"""Ops along an axis that a mesh splits give what they give on one device.

Each fixed case is one that XLA's SPMD partitioner gets wrong when it is left to itself.
"""

import math

import jax
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dynaxla
from tests.helpers import check, slow_except

TWO_AXES = {"a": 2, "b": 2}


def check_split(fn, x, axis, mesh=None, grad=False):
    def call(x):
        return fn(x)

    torch._dynamo.reset()
    shard = {"x": (*[None] * axis, "a")}
    options = {"mesh": mesh or {"a": 2}, "shard": shard, "cache": False}
    check(call, x, grad=grad, options=options, rtol=1e-5, atol=1e-5)


def counting(*shape):
    return -torch.arange(1.0, 1 + math.prod(shape)).view(shape)


def test_two_paddings_keep_their_own_values():
    def twins(x):
        ones = torch.ones(1, 1, 3, 3)
        return [
            *(x.cumsum(2), x.cumprod(2)),
            *(F.max_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 3, 1, 1), F.conv2d(x, ones, padding=1)),
            *(F.pad(x, (0, 0, 1, 1)), F.pad(x, (0, 0, 1, 1), value=7)),
        ]

    check_split(twins, counting(1, 1, 4, 4), 2)


def test_two_paddings_within_a_jax_function_do_too():
    twins = dynaxla.from_jax(lambda x: [jax.lax.pad(x, fill, [(1, 1, 0)]) for fill in (0.0, 7.0)])
    check_split(twins, counting(4), 0)


SPECIAL = st.sampled_from([0.0, -0.0, 1.5, -2.0, 7.0, math.nan, math.inf, -math.inf])


@st.composite
def paddings(draw):
    mesh = draw(st.sampled_from([{"a": 2}, {"a": 4}, TWO_AXES]))
    shape = draw(st.lists(st.sampled_from([2, 3, 1]), min_size=3, max_size=3))
    axis = draw(st.integers(0, 2))
    shape[axis] *= mesh["a"]
    x = torch.tensor(draw(st.lists(SPECIAL, min_size=1, max_size=7)))
    x = x.repeat(math.prod(shape))[: math.prod(shape)].view(shape).clone()
    widths = draw(st.tuples(st.integers(-1, 3), st.integers(0, 3)))
    return mesh, x, widths[:: draw(st.sampled_from([1, -1]))], draw(SPECIAL), axis


@pytest.mark.parametrize("axis", slow_except(range(3), 1))
@settings(max_examples=3)
@given(case=paddings())
def test_padding_is_that_of_one_device(axis, case):
    mesh, x, widths, fill, split = case
    widths = (0, 0) * (2 - axis) + widths

    def padded(x):
        # Each is padded along the split axis. The last is one longer, and so is split unevenly.
        longer = torch.cat([x, x.narrow(axis, 0, 1)], axis)
        fills = [F.pad(y, widths, value=value) for y in (x, longer) for value in (0, fill, 3)]
        return [*fills, fills[1].amax(axis), fills[4].flip(axis), x.cumsum(axis)]

    check_split(padded, x.movedim(split, axis).contiguous(), axis, mesh, grad=True)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_an_empty_input_is_padded(shape):
    def padded(x):
        return [F.pad(x, (1, 0, 2, 1), value=value) for value in (0, 7)]

    check_split(padded, torch.ones(shape), 0, grad=True)


def test_an_extreme_keeps_the_nan_of_any_device():
    x = counting(4, 5)
    x[range(4), range(4)] = math.nan

    def extremes(x):
        first = torch.zeros(4, 5, dtype=torch.long)
        scattered = x.new_zeros(1, 5).scatter_reduce(0, first, x, "amax")
        return x.amax(0), x.double().amin(0), x.bfloat16().amax(0), scattered

    check_split(extremes, x, 0, {"a": 4})


def test_fewer_results_than_devices():
    def few(x):
        pools = [F.avg_pool1d(x, 2, stride, 1) for stride in (2, 5)]
        return x[..., 1::3] * 2, *pools, torch.fft.fft(x, n=2), torch.fft.fft(x, n=6)

    check_split(few, counting(1, 2, 2), 2)


def test_a_scatter_whose_indices_are_split_unevenly():
    def scattered(x):
        longer = F.pad(x, (0, 0, 0, 2), value=5)
        return longer.index_add(0, torch.arange(-1, 7).clamp(min=0), longer)

    check_split(scattered, counting(6, 2), 0, {"a": 3})


@pytest.mark.parametrize(
    ("shape", "kernel", "groups", "axis"),
    [((1, 2, 4), (2, 2, 3), 1, 2), ((4, 4, 3), (4, 1, 3), 4, 0), ((1, 4, 3), (4, 2, 1), 2, 1)],
    ids=["space", "batch", "channels"],
)
def test_a_convolution_beside_an_unused_mesh_axis(shape, kernel, groups, axis):
    def convolved(x, weight):
        return F.conv1d(
            x, weight, stride=1 + kernel[-1] // 2, padding=kernel[-1] // 2, groups=groups
        )

    options = {"mesh": TWO_AXES, "shard": {"x": (*[None] * axis, "a")}}
    check(convolved, counting(*shape), counting(*kernel), grad=True, options=options)


def test_a_convolution_within_a_jax_function_beside_an_unused_mesh_axis():
    def convolved(x):
        return [jax.lax.conv(x, x[..., :3], (2,), [(1, 1)]), x * 2]

    check_split(dynaxla.from_jax(convolved), counting(1, 2, 4), 2, TWO_AXES)
