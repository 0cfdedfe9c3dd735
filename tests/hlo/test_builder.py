"""The builder's ops, run on XLA without torch's tracing, against NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynaxla import devices, hlo, targets
from dynaxla.compat import xla
from dynaxla.hlo import axes
from dynaxla.ir import sizes
from dynaxla.lowering.context import building
from dynaxla.settings import Settings

target = targets.named("cpu")
ROWS, COLUMNS = sizes.symbol("rows", 0, 4), sizes.symbol("columns", 0, 5)


def run(function, x, shape=None):
    """Apply `function` to `x`, which is padded with NaN up to the capacities of `shape`."""
    device = devices.native("cpu", torch.get_num_threads())
    shape = shape or x.shape
    true = {repr(d): n for d, n in zip(shape, x.shape, strict=True) if isinstance(d, sizes.Size)}
    with building(target.name, Settings()) as builder:
        builder.symbols = {name: hlo.constant(n, hlo.i64) for name, n in true.items()}
        argument = builder.main.add_argument(shape, hlo.f32)
        result = function(argument)
        builder.main.results = [hlo.compact(result, range(result.ndim))]
        for hlo_pass in target.hlo_passes:
            hlo_pass(builder.main)
        text = hlo.Module("test", builder.main).text
    widths = [(0, capacity - n) for capacity, n in zip(argument.extent, x.shape, strict=True)]
    padded = torch.tensor(np.pad(x, widths, constant_values=np.nan), dtype=torch.float32)
    executable = xla.compile_module(device.handle, text, target.flags(Settings()))
    got = device.get(executable.execute([device.put(padded)])[0]).numpy()
    return got[tuple(slice(sizes.substitute(dim, true)) for dim in result.shape)]


def test_merging_and_splitting_padded_axes_moves_nothing():
    [merged, width] = axes.regroup([ROWS, COLUMNS, 6], [COLUMNS * ROWS, 6])
    assert [repr(factor) for factor in merged.factors] == ["rows", "columns"]
    assert axes.regroup([merged, width], [ROWS, COLUMNS, 2, 3]) is not None
    assert axes.regroup([merged, width], [COLUMNS, ROWS, 6]) is None


PADDED = {
    "regroup": (
        lambda x: hlo.reshape(x, [COLUMNS, 2, ROWS]),
        lambda x: x.reshape(x.shape[1], 2, x.shape[0]),
    ),
    "sort": (
        lambda x: hlo.sort([hlo.reshape(x, [x.numel])], 0, lambda a, b: a < b)[0],
        lambda x: np.sort(x, axis=None),
    ),
    "append a row": (
        lambda x: hlo.concatenate([x, hlo.full([ROWS, 1, 2], 7, hlo.f32)], 1),
        lambda x: np.concatenate([x, np.full((len(x), 1, 2), 7)], 1),
    ),
    "contract": (
        lambda x: hlo.einsum("abi,abj->ij", x, hlo.reverse(x, [1])),
        lambda x: np.einsum("abi,abj->ij", x, x[:, ::-1]),
    ),
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("shape", [(3, 2), (4, 5), (0, 3), (1, 0)])
def test_padding_never_shows(name, shape):
    ours, numpys = PADDED[name]
    x = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)
    np.testing.assert_allclose(run(ours, x, [ROWS, COLUMNS, 2]), numpys(x), rtol=1e-5, atol=1e-6)


@settings(max_examples=25)
@given(
    st.permutations(range(4)),
    st.sets(st.integers(0, 3)),
    st.sampled_from(["add", "maximum", "minimum"]),
)
def test_reductions_in_any_memory_order(order, along, combiner):
    x = np.random.default_rng(0).normal(size=(3, 17, 1, 20)).astype(np.float32)
    x[1, 2, 0, 3], x[2, 5, 0, 7], x[0, 0, 0, 0] = np.nan, -np.nan, -np.inf
    got = run(lambda x: hlo.reduce(hlo.transpose(x, order), along, combiner), x)
    want = getattr(np, combiner).reduce(x.transpose(order), axis=tuple(along))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(20_000_003,), (3_000_001, 2), (600_000, 8)])
def test_long_sums_do_not_drift(shape):
    x = np.full(shape, 0.1, dtype=np.float32)
    got = run(lambda x: hlo.reduce_sum(x, [0]), x)
    np.testing.assert_allclose(got, x.sum(0, dtype=np.float64), rtol=1e-5)


def test_dead_ops_are_left_out_and_common_subexpressions_merged():
    with hlo.Builder(target.name).active() as builder:
        x = builder.main.add_argument([2], hlo.f32)
        hlo.log(x)
        builder.main.results = [hlo.exp(x) + hlo.exp(x)]
    text = hlo.Module("test", builder.main).text
    assert (text.count("stablehlo.log"), text.count("stablehlo.exponential")) == (0, 1)


def test_operands_of_different_types_are_refused():
    with hlo.Builder(target.name).active(), pytest.raises(TypeError, match="differ in type"):
        hlo.constant(1, hlo.f32) + hlo.constant(1, hlo.i64)


def test_a_private_function_is_printed_once_and_sees_padded_sizes():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    foreign = """func.func private @twice(%x: tensor<f32>) -> tensor<f32> {
        %y = stablehlo.add %x, %x : tensor<f32>
        return %y : tensor<f32> }"""

    def main(x):
        def total(y):
            hlo.check(y >= 0, "negative")
            summed = hlo.reduce_sum(y, [0, 1])
            return [y + hlo.call_foreign("twice", foreign, [summed], [((), hlo.f32)])[0]]

        layer = hlo.function([(x.shape, x.dtype)], total)
        hlo.function([(x.shape, x.dtype)], lambda y: [hlo.exp(y)])
        [result] = layer(*layer(x))
        result = result + hlo.convert(hlo.builder().failure, hlo.f32)
        layer(-result)
        result = result + hlo.convert(hlo.builder().failure, hlo.f32)
        hlo.builder().main.results = [result]
        assert hlo.Module("test", hlo.builder().main).text.count("func.func") == 3
        return result

    once = x + 2 * x.sum()
    np.testing.assert_array_equal(run(main, x, [ROWS, COLUMNS]), once + 2 * once.sum() + 1)
