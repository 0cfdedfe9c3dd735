"""The machine code of products, by itself: against float64, and beside unreadable pages."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynaxla.kernels import dots, library, panels, tiles
from dynaxla.kernels.formats import FORMATS, GroupedInt4
from dynaxla.kernels.tasks import Rows, Shape
from tests.kernels.machine import DTYPES, TILES, run

F32 = FORMATS["f32"]
every_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
# Each count of rows may need a kernel of its own, which takes longer to generate than to test.
every_effort = pytest.mark.parametrize(
    "rows, examples",
    [
        pytest.param(st.sampled_from([1, 47]), 6, id="quick"),
        pytest.param(
            st.integers(1, 13) | st.integers(14, 200), 40, id="long", marks=pytest.mark.slow
        ),
    ],
)


@st.composite
def shapes(draw, rows, fewest_columns, shortest):
    length = draw(st.integers(shortest, shortest + 70) | st.integers(shortest, 5000))
    columns = draw(st.integers(fewest_columns, fewest_columns + min(400, 200_000 // length)))
    return Shape(draw(st.integers(1, 2)), draw(rows), columns, length)


def drawn(shape, name):
    if name == "i8":
        return torch.randint(-128, 128, shape, dtype=torch.int8)
    return torch.randn(shape).to(DTYPES[name])


def check_product(kernel, sizes, x, stored, weights, padding, is_offset=False):
    """`weights` is [batch, length, columns], and exact. Up to `padding` last rows are padding."""
    rows, is_exact = max(x.shape[1] - padding, 0), x.dtype is torch.int8
    x[:, rows:] = 99 if is_exact else torch.nan
    dtype = torch.int32 if is_exact else torch.float32
    unwritten = torch.full((*x.shape[:2], weights.shape[2]), 1e9).to(dtype)
    skips = isinstance(sizes.rows, Rows)
    sizes = sizes.for_rows(Rows.first(rows)) if skips else sizes._replace(rows=rows)
    [got] = run(kernel, sizes, [x ^ -128 if is_offset else x, *stored], [unwritten])
    assert got[:, rows:].eq(1e9 if skips else 0).all()
    got, x = got[:, :rows], x[:, :rows]
    want = x.double() @ weights.double()
    if is_exact:
        assert torch.equal(got.double(), want)
    else:
        eager = x.float() @ weights.float()
        # Among a few results, eager may be lucky: allow for what rounding a few times does.
        luck = 2**-22 * (x.double() ** 2 @ weights.double() ** 2).sqrt().norm()
        assert (got - want).norm() <= max(2 * (eager - want).norm(), luck)


def dots_formats(tile):
    """Inputs, weights, and whether to use a dot instruction."""
    yield from (("f32", name, False) for name in FORMATS)
    yield "i8", "i8", False
    yield from ((name, name, True) for name in tile.dots)


@every_effort
@pytest.mark.parametrize(
    "tile, inputs, weights, has_instruction",
    [(tile, *case) for tile in TILES for case in dots_formats(tile)],
    ids=lambda value: getattr(value, "name", None),
)
def test_weights_along_the_sum(tile, inputs, weights, has_instruction, rows, examples):
    if has_instruction and not tiles.has_dot(tile, weights):
        pytest.skip("this CPU lacks the instruction")

    @settings(max_examples=examples)
    @given(shapes(rows, tile.columns, dots.SHORTEST), st.sampled_from([0, 0, 1, 30]))
    def check(shape, padding):
        x = drawn((shape.batch, shape.rows, shape.length), inputs)
        w = drawn((shape.batch, shape.columns, shape.length), weights)
        kernel, sizes = dots.plan(tile, FORMATS[inputs], FORMATS[weights], has_instruction, shape)
        check_product(kernel, sizes, x, [w], w.mT, padding)

    check()


@every_tile
def test_one_row_reads_large_weights_as_one_stream(tile):
    x, w = drawn((1, 1, 301), "f32"), drawn((1, 503, 301), "f32")
    kernel, sizes = dots.plan(tile, F32, F32, False, Shape(1, 1, 503, 301))
    assert kernel.columns == 1
    check_product(kernel, sizes, x, [w], w.mT, 0)


@every_effort
@every_tile
@pytest.mark.parametrize("weights", FORMATS)
def test_weights_along_the_columns(tile, weights, rows, examples):
    @settings(max_examples=examples)
    @given(shapes(rows, panels.width_of(tile, F32), 1), st.sampled_from([0, 0, 1, 30]))
    def check(shape, padding):
        x = drawn((shape.batch, shape.rows, shape.length), "f32")
        w = drawn((shape.batch, shape.length, shape.columns), weights)
        check_product(*panels.plan(tile, FORMATS[weights], shape), x, [w], w, padding)

    check()


def packed_int4(nibbles, width, neighbours):
    """From [inputs, outputs]."""
    blocks = nibbles.view(len(nibbles), -1, width).transpose(0, 1).to(torch.uint8)
    low, high = (blocks[..., ::2], blocks[..., 1::2]) if neighbours else blocks.chunk(2, dim=2)
    return low | high << 4


@every_effort
@every_tile
@pytest.mark.parametrize(
    "width, neighbours, scales", [(64, False, "bf16"), (32, False, "f32"), (32, True, "f16")]
)
def test_grouped_int4(tile, width, neighbours, scales, rows, examples):
    @settings(max_examples=examples)
    @given(
        rows,
        st.integers(1, 7),
        st.sampled_from([32, 64, 128, 256]),
        st.integers(1, 9),
        st.sampled_from([0, 16]),
        st.sampled_from([0, 0, 1, 30]),
    )
    def check(rows, blocks, group, groups, further_columns, padding):
        shape = Shape(1, rows, blocks * width, group * groups)
        nibbles = torch.randint(16, (shape.length, shape.columns))
        pairs = drawn((groups, shape.columns + further_columns, 2), scales)
        scale, offset = pairs[:, : shape.columns].double().repeat_interleave(group, 0).unbind(2)
        weights = GroupedInt4(width, neighbours, FORMATS[scales])
        kernel, sizes = panels.plan(tile, weights, shape, group, pairs.shape[1])
        x, stored = drawn((1, rows, shape.length), "f32"), packed_int4(nibbles, width, neighbours)
        exact = (nibbles - 8) * scale + offset
        check_product(kernel, sizes, x, [stored, pairs], exact[None], padding)

    check()


@every_tile
def test_int4_weights_keep_an_infinite_or_huge_input(tile):
    nibbles, pairs = torch.randint(16, (64, 64)), torch.tensor([0.25, 0.0]).repeat(2, 64, 1)
    kernel, sizes = panels.plan(tile, GroupedInt4(32, False, F32), Shape(1, 1, 64, 64), 32, 64)
    for number in (torch.inf, 2.0**120):
        x = torch.zeros(1, 64).index_fill(1, torch.tensor(40), number)
        [got] = run(
            kernel, sizes, [x, packed_int4(nibbles, 32, False), pairs], [torch.empty(1, 64)]
        )
        torch.testing.assert_close(got, x @ ((nibbles - 8) / 4), rtol=0, atol=0, equal_nan=True)


@every_tile
@pytest.mark.parametrize("is_along_sum", [True, False])
def test_a_tile_that_steps_back_takes_no_infinity_twice(tile, is_along_sum):
    shape = Shape(1, 47, 67, 67)
    x, w = torch.ones(1, 47, 67), torch.ones(1, 67, 67)
    x[0, 1, 63], x[0, 2, 66], w[0, 63, 62], w[0, 5, 66] = torch.inf, torch.nan, -torch.inf, 0
    plan = functools.partial(dots.plan, tile, F32, F32, False) if is_along_sum else None
    kernel, sizes = plan(shape) if plan else panels.plan(tile, F32, shape)
    [got] = run(kernel, sizes, [x, w.mT if is_along_sum else w], [torch.empty(1, 47, 67)])
    torch.testing.assert_close(got, x @ w, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_what_this_cpu_cannot_run_compiles(tile):
    shape, kernels = Shape(1, 47, 64, 64), []
    for inputs, weights, has_instruction in dots_formats(tile):
        if tile not in tiles.runnable() or (has_instruction and not tiles.has_dot(tile, weights)):
            kernels += [dots.plan(tile, FORMATS[inputs], FORMATS[weights], has_instruction, shape)]
    if tile not in tiles.runnable():
        kernels += [panels.plan(tile, GroupedInt4(32, True, FORMATS["f16"]), shape, 32, 64)]
    for kernel, _ in kernels:
        assert b"run_task" in library.generate(kernel)
