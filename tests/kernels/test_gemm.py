"""Products of many rows and their epilogues: the machine code by itself, and inside executables."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import dynaxla
from dynaxla.kernels import gemm, library, tiles
from dynaxla.kernels.epilogue import OPERATIONS, Epilogue, Read, Step
from dynaxla.kernels.formats import FORMATS, WIDENED_INT8
from dynaxla.kernels.gemm import Layout
from dynaxla.kernels.tasks import Rows, Shape
from tests.helpers import check, on_xla, slow_except, temporary_bytes
from tests.kernels.machine import DTYPES, TILES, kernels_called, run, small_integers
from tests.kernels.test_products import check_product, drawn

F32 = FORMATS["f32"]
every_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
is_default = pytest.mark.skipif(
    not tiles.runnable() or tiles.runnable()[0].architecture != "x86_64",
    reason="the kernel is not the default on this CPU",
)


def variants(tile):
    yield from ((name, name, layout) for name in ("f32", *tile.dots) for layout in Layout)
    for name in ("bf16", "f16", "i8"):
        yield from (("f32", name, layout) for layout in (Layout.LINEAR, Layout.MATRIX))


def laid_out(tile, weights, layout):
    """From [batch, length, columns]."""
    if layout is Layout.PACKED:
        strips = weights.unflatten(2, (-1, gemm.strip_of(tile)))
        words = strips.unflatten(1, (-1, 4 // weights.itemsize))
        return words.permute(0, 3, 1, 4, 2)
    return weights.mT if layout is Layout.LINEAR else weights


def case(tile, inputs, weights, layout):
    """Generating a kernel takes longer than testing it, so the quick suite has a choice."""
    is_plain = inputs == weights == "f32" and layout is Layout.LINEAR
    is_quick = is_plain or (tile is TILES[0] and (inputs == weights or weights == "f16"))
    name = f"{tile.name}-{inputs}-{weights}-{layout.value}"
    marks = () if is_quick else pytest.mark.slow
    return pytest.param(tile, inputs, weights, layout, id=name, marks=marks)


@pytest.mark.parametrize(
    "tile, inputs, weights, layout", [case(tile, *v) for tile in TILES for v in variants(tile)]
)
def test_against_float64(tile, inputs, weights, layout):
    if inputs != "f32" and not tiles.has_dot(tile, inputs):
        pytest.skip("this CPU lacks the instruction")

    @settings(max_examples=12)
    @given(
        st.integers(1, 2),
        st.integers(1, 14) | st.integers(15, 400),
        st.integers(gemm.WIDTH, 200),
        st.integers(gemm.SHORTEST, 150) | st.integers(120, 1300),
        st.sampled_from([0, 0, 1, 30, 200]),
    )
    def check_one(batch, rows, columns, words, padding):
        columns -= columns % gemm.WIDTH * (layout is Layout.PACKED)
        shape = Shape(batch, rows, columns, words * 4 // FORMATS[inputs].size)
        x = drawn((shape.batch, rows, shape.length), inputs)
        w = drawn((shape.batch, shape.length, columns), weights)
        kernel, sizes = gemm.plan(tile, FORMATS[inputs], FORMATS[weights], layout, shape)
        check_product(kernel, sizes, x, [laid_out(tile, w, layout)], w, padding, kernel.is_offset)

    check_one()


@every_tile
@pytest.mark.parametrize("layout", [Layout.LINEAR, Layout.MATRIX])
def test_widened_int8_is_exact(tile, layout):
    for rows, columns, length in [(1, 64, 32), (53, 75, 38), (14, 130, 1102)]:
        x, w = drawn((1, rows, length), "i8"), drawn((1, length, columns), "i8")
        x[0, 0], w[0, :, 0] = -128, -128
        shape = Shape(1, rows, columns, length)
        kernel, sizes = gemm.plan(tile, WIDENED_INT8, FORMATS["i8"], layout, shape)
        result = torch.empty(shape[:3], dtype=torch.int32)
        [got] = run(kernel, sizes, [x.short(), laid_out(tile, w, layout)], [result])
        assert torch.equal(got.double(), x.double() @ w.double())


def finished(tile, steps, x, w, operands, dtype, true_rows=None):
    shape = Shape(*x.shape[:2], w.shape[1], w.shape[2])
    kernel, sizes = gemm.plan(tile, F32, F32, Layout.LINEAR, shape)
    kernel = dataclasses.replace(kernel, epilogue=Epilogue(tuple(steps)))
    sizes = sizes.for_rows(true_rows or sizes.rows)
    return run(kernel, sizes, [x, w, *operands], [torch.ones(shape[:3], dtype=dtype)])[0]


def applied(tile, operation, values, dtype="f32"):
    """To each of the values, which the epilogue reads beside a product that it ignores."""
    values = F.pad(values, (0, -len(values) % 64)).view(1, -1, 64)
    steps = [Read("f32", True, True), Step(dtype, operation, (1,))]
    x, w = torch.zeros(1, values.shape[1], 16), torch.zeros(1, 64, 16)
    return values.flatten(), finished(tile, steps, x, w, [values], DTYPES[dtype]).flatten()


def floats_of_every_size():
    bits = torch.randint(-(2**31), 2**31, (20_000,)).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 88.7, 88.8, -87.5, -103.0])
    return torch.cat([bits, edges, torch.linspace(-5, 5, 20_001), torch.linspace(-110, 90, 9_001)])


@every_tile
@pytest.mark.parametrize(
    "name, function", [("exponential", torch.exp), ("tanh", torch.tanh), ("chlo.erf", torch.erf)]
)
def test_functions_are_within_two_units_in_the_last_place(tile, name, function):
    x, got = applied(tile, name, floats_of_every_size())
    want = function(x.double()).float()
    assert_close(got, want, rtol=2**-22, atol=2**-149, equal_nan=True)
    assert torch.equal(got.signbit()[~x.isnan()], want.signbit()[~x.isnan()])


@every_tile
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_narrow_results_round_as_in_torch(tile, dtype):
    ties = (torch.arange(2**16).int() << 16 | 0x8000).view(torch.float32)
    x, got = applied(tile, "convert", torch.cat([floats_of_every_size(), ties]), dtype)
    assert_close(got, x.to(got.dtype), rtol=0, atol=0, equal_nan=True)


@every_tile
@pytest.mark.parametrize("true", [Rows.first(9), Rows(15, 5, 8), Rows(39, 1, 4), Rows(150, 50, 52)])
def test_each_kind_of_operand_with_padding_and_a_panel_that_steps_back(tile, true):
    x, w = small_integers(2, 157, 19), small_integers(2, 75, 19)
    is_padding = torch.ones(157, dtype=torch.bool)
    is_padding[true.place(torch.arange(true.true))] = False
    x[:, is_padding], x[0, 0, 18], w[1, 70, 3] = math.nan, math.inf, math.nan
    scale, rows, bias = torch.randn(1), torch.randn(2, 157, 1).half(), small_integers(75).char()
    residual = torch.randn(2, 157, 75).bfloat16()
    steps = [
        *(Read("f32", False, False), Step("f32", "multiply", (0, 1))),
        *(Read("f16", True, False), Step("f32", "divide", (2, 3))),
        *(Read("i8", False, True), Step("bf16", "subtract", (4, 5))),
        *(Read("bf16", True, True), Step("bf16", "maximum", (6, 7))),
    ]
    got = finished(tile, steps, x, w, [scale, rows, bias, residual], torch.bfloat16, true)
    want = (x @ w.mT * scale / rows - bias).bfloat16().maximum(residual)
    want[:, is_padding] = 1
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_what_this_cpu_cannot_run_compiles(tile):
    steps = [Step("f32", "convert", (0,)), Step("bf16", "chlo.erf", (1,))]
    for name in ("f32", *tile.dots):
        if tile not in tiles.runnable() or (name != "f32" and not tiles.has_dot(tile, name)):
            kernel = gemm.Gemm(
                tile, FORMATS[name], FORMATS[name], Layout.LINEAR, Epilogue(tuple(steps))
            )
            assert b"run_task" in library.generate(kernel)


def test_every_operation_keeps_its_meaning():
    a, b = torch.cartesian_prod(
        *[torch.tensor([-2.5, 0, 1, 3, 7, math.inf, -math.inf, math.nan])] * 2
    ).T
    names = "add", "minimum", "maximum"
    comparisons = [name for name in OPERATIONS if name.isupper()]
    reads, x, w = [Read("f32", False, True)] * 2, torch.ones(1, 1, 16), torch.ones(1, 64, 16)
    for tile in TILES[:1]:
        for name in names:
            got = finished(tile, [*reads, Step("f32", name, (1, 2))], x, w, [a, b], torch.float32)
            assert_close(got.flatten(), getattr(torch, name)(a, b), equal_nan=True)
        for name in comparisons:
            steps = [*reads, Step("i1", name, (1, 2)), Step("f32", "negate", (0,))]
            got = finished(tile, [*steps, Step("f32", "select", (3, 0, 4))], x, w, [a, b], x.dtype)
            assert torch.equal(got.flatten() > 0, getattr(torch, name.lower())(a, b))


def fused_products():
    return [name for name in kernels_called() if "_gemm_" in name and "_then_" in name]


@is_default
@pytest.mark.parametrize(
    "dtype", slow_except([torch.float32, torch.bfloat16, torch.half], torch.float32)
)
def test_what_follows_a_product_needs_no_memory(dtype):
    def layers(x, weights, bias, residual):
        a, b, c, d, e = (F.linear(x, weight, bias) for weight in weights)
        return F.gelu(a), F.gelu(b, approximate="tanh"), c.relu(), F.silu(d), e * 0.3 + residual

    x, bias, residual = small_integers(2, 130, 128), torch.randn(192), torch.randn(2, 130, 192)
    x[0, 1, 2] = math.nan
    weights = [small_integers(192, 128, dtype=dtype) / 16 for _ in range(5)]
    arguments = x.to(dtype), weights, bias.to(dtype), residual.to(dtype)
    assert_close(on_xla(layers)(*arguments), layers(*arguments), equal_nan=True)
    if dtype is torch.float32:
        assert len(fused_products()) == 5 and temporary_bytes() < residual.nbytes


@is_default
def test_a_value_that_is_read_elsewhere_ends_the_epilogue():
    def layers(x, gate, up, rows, middle):
        first, second = F.linear(x, gate) * rows, F.linear(x, up)
        third = F.linear(x + 1, up).view(2, 130, 3, 64) * middle
        return first, (first + 1).relu() * second, third, F.linear(x * 2, gate) + first.flip(0)

    shapes = (2, 130, 128), (192, 128), (192, 128), (2, 130, 1), (3, 1)
    check(layers, *(small_integers(*shape) for shape in shapes), rtol=0, atol=0)
    assert fused_products()


@is_default
def test_padded_rows_reach_no_result():
    def layer(x, weight, bias):
        y = F.linear(x * x / x, weight, bias) - 1000
        return y.amax(0), F.linear(x, weight * 2).relu().sum(0)

    fast, weight, bias = on_xla(layer, buckets=[400]), small_integers(128, 128), small_integers(128)
    for rows in (7, 290):
        x = small_integers(rows, 128) * 2 + 1
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(fast(x, weight, bias), layer(x, weight, bias), rtol=0, atol=0)
    assert fused_products() and dynaxla.stats().xla_compiles == 1


@is_default
def test_a_padded_batch_of_padded_sequences_with_its_gradients():
    def layer(x, weight, bias):
        return F.linear(x * x / x, weight, bias).relu()

    fast, weight, bias = on_xla(layer, buckets=[24]), small_integers(128, 128), small_integers(128)
    for batch, length in [(3, 7), (23, 2), (24, 24)]:
        x = (small_integers(batch, length, 128) > 0) * 2.0 - 1
        torch._dynamo.mark_dynamic(x, [0, 1])
        arguments = [v.requires_grad_() for v in (x, weight, bias)]
        got, want = fast(*arguments), layer(*arguments)
        assert fused_products()
        grads = (torch.autograd.grad(y.sum(), arguments) for y in (got, want))
        assert_close((got, next(grads)), (want, next(grads)), rtol=0, atol=0)
    assert dynaxla.stats().xla_compiles == 2


@is_default
@pytest.mark.parametrize("dtype", slow_except([torch.float32, torch.bfloat16], torch.float32))
def test_both_gradients(dtype):
    arguments = [small_integers(*shape, dtype=dtype) for shape in ((256, 128), (192, 128), (192,))]
    arguments, grad = [x.requires_grad_() for x in arguments], small_integers(256, 192, dtype=dtype)
    got, want = (
        torch.autograd.grad(f(*arguments), arguments, grad) for f in (on_xla(F.linear), F.linear)
    )
    assert_close(got, want, rtol=0, atol=0)
    if dtype is torch.float32:
        assert sum("_gemm_" in name for name in kernels_called()) == 2


@is_default
def test_integer_sums_are_exact_and_then_scaled():
    def layer(x, weight, rows, columns):
        return torch._int_mm(x, weight), torch._int_mm(x, weight.T).float() * rows * columns

    x, weight = drawn((130, 256), "i8"), drawn((256, 256), "i8")
    check(layer, x, weight, torch.randn(130, 1), torch.randn(256), rtol=0, atol=0)


@is_default
@pytest.mark.parametrize("dtype", slow_except([torch.float32, torch.bfloat16], torch.float32))
@torch.no_grad()
def test_frozen_weights_are_packed_once_and_again_after_a_change(dtype):
    layers = torch.nn.ModuleList(torch.nn.Linear(256, 256, dtype=dtype) for _ in range(3))
    for weight in layers.parameters():
        weight.copy_(small_integers(*weight.shape))

    def model(x):
        return layers[0](x), layers[1](x), layers[2](x + 1), layers[2](x - 1), -x @ layers[2].weight

    x, fast = small_integers(33, 256, dtype=dtype), on_xla(model, freeze=True)
    for _ in range(2):
        assert_close(fast(x), model(x), rtol=0, atol=0)
        layers[2].weight.data.neg_()
    if dtype is torch.float32:
        assert sum("_packed" in name for name in kernels_called()) == 4
        assert temporary_bytes() < layers[0].weight.nbytes
