"""The machine code of attention, by itself: against float64, and beside unreadable pages."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dynaxla.kernels import library, tiles
from dynaxla.kernels.attention import plans
from dynaxla.kernels.attention.heads import Sizes, Strides
from dynaxla.kernels.formats import FORMATS
from tests.helpers import slow_except
from tests.kernels.machine import DTYPES, TILES, run

aten = torch.ops.aten
BY_NAME = {tile.name: tile for tile in TILES}


@dataclass
class Case:
    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int
    causal: bool
    padding: tuple[int, int, int]
    """Of the batch, the queries and the keys."""
    orders: list[tuple[int, ...]]
    mask_axes: tuple[bool, bool, bool]
    hidden: float
    filled: int
    new_rows: tuple[int, int]
    """The key and the value that come apart, if there are such positions."""


def cases(queries, group, query_padding):
    order = st.permutations([0, 1, 2]).map(lambda axes: (*axes, 3))
    return st.builds(
        Case,
        st.integers(1, 2),
        st.integers(1, 2),
        group,
        queries,
        st.integers(1, 20) | st.integers(21, 200),
        st.booleans(),
        st.tuples(st.integers(0, 1), query_padding, st.sampled_from([0, 1, 70])),
        st.lists(order, min_size=5, max_size=5),
        st.tuples(*[st.booleans()] * 3),
        st.sampled_from([-math.inf, -math.inf, torch.finfo(torch.float32).min]),
        st.integers(1, 200),
        st.tuples(*[st.integers(-1, 70)] * 2),
    )


# Each needs one kernel forward and one backward, but for the last.
ROWS = {
    "step": cases(st.just(1), st.integers(1, 2), st.just(0)),
    "blocks": cases(st.integers(33, 150), st.integers(1, 3), st.sampled_from([0, 1, 70])),
    "any": cases(st.integers(1, 4) | st.integers(5, 40), st.integers(1, 4), st.integers(0, 2)),
}


def drawn_mask(case):
    """With holes, a row that is hidden throughout, and an end that a cache has not filled."""
    full = case.batch, case.key_heads * case.group, case.queries
    shape = [n if is_full else 1 for n, is_full in zip(full, case.mask_axes, strict=True)]
    mask = torch.randn(*shape, case.keys)
    mask[mask < -1] = mask[..., case.filled :] = mask[0, 0, 1:2] = case.hidden
    return mask


def laid_out(x, order, more_batch, more_positions):
    """Padded with NaN, as a dense buffer and the strides to read it by."""
    x = F.pad(x, (0, 0, 0, more_positions, 0, 0, 0, more_batch), value=math.nan)
    buffer = x.permute(order).contiguous()
    steps = [buffer.stride(order.index(axis)) * (x.shape[axis] > 1) for axis in range(3)]
    return buffer, Strides(*steps)


def row_apart(cache, position):
    if not 0 <= position < cache.shape[2]:
        return cache, torch.full([1], math.nan)
    return cache.index_fill(2, torch.tensor(position), math.nan), cache[:, :, position]


def by_kernels(tile, name, case, scale, query, key, value, mask, grad):
    (more_batch, more_queries, more_keys), (batch, heads, queries, width) = (
        case.padding,
        query.shape,
    )
    padded_mask = torch.zeros(1, 1, 1, 1)
    if mask is not None:
        padded_mask = F.pad(
            mask, (0, more_keys + -(case.keys + more_keys) % tile.lanes), value=math.nan
        )
    (key, new_key), (value, new_value) = map(row_apart, (key, value), case.new_rows)
    tensors = query, key, value, padded_mask, grad
    paddings = [(more_batch, n) for n in (more_queries, more_keys, more_keys)]
    paddings += [(0, 0), paddings[0]]
    buffers, strides = zip(
        *(
            laid_out(x, order, *p)
            for x, order, p in zip(tensors, case.orders, paddings, strict=True)
        ),
        strict=True,
    )
    extents = queries + more_queries, case.keys + more_keys
    sizes = Sizes(
        0,
        1,
        batch,
        heads,
        1,
        case.group,
        queries,
        extents[0],
        case.keys,
        extents[1],
        case.causal,
        *strides,
        *case.new_rows,
    )
    variant = tile, FORMATS[name], width, mask is not None, batch + more_batch, sizes

    def unwritten(positions, last):
        return torch.full((batch + more_batch, positions, heads, last), math.nan)

    def real(x, positions):
        assert not x[batch:].any() and not x[:, positions:].any()
        return x[:batch, :positions].transpose(1, 2)

    operands = [torch.tensor([scale]), *buffers[:4], new_key, new_value]
    results = [unwritten(extents[0], width), unwritten(extents[0], 2)]
    output, statistics = (
        real(x, queries) for x in run(*plans.forward(*variant), operands, results)
    )
    logsumexp = statistics[..., 0] + statistics[..., 1].log()
    pairs = torch.stack([logsumexp, (output * grad).sum(3)], 3)
    operands += [buffers[4], laid_out(pairs, (0, 2, 1, 3), *paddings[0])[0]]
    results = [unwritten(positions, width) for positions in (*extents, extents[1])]
    grad_query, *shared = run(*plans.backward(*variant), operands, results)
    shared = [real(x, case.keys).unflatten(1, (-1, case.group)).sum(2) for x in shared]
    return output, logsumexp, real(grad_query, queries), *shared


def by_aten(dtype, case, scale, *tensors):
    query, key, value, mask, grad = (x if x is None else x.to(dtype) for x in tensors)
    options = {"dropout_p": 0.0, "is_causal": case.causal, "attn_mask": mask, "scale": scale}
    results = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *results, *backward(grad, query, key, value, *results, **options)


KINDS = [
    (tile, rows, *variant)
    for tile in BY_NAME
    for rows in ROWS
    for variant in [("f32", 64, False), ("bf16", 80, True), ("f16", 16, True), ("f32", 256, True)]
]
QUICK = [
    kind
    for kind in KINDS
    if (kind[0] == TILES[-1].name and kind[1] != "any" and kind[2] == "bf16")
    or (kind[0] == TILES[0].name and kind[1] != "any" and kind[3] == 64)
]


@pytest.mark.parametrize("tile, rows, name, width, has_mask", slow_except(KINDS, *QUICK))
def test_forward_and_backward(tile, rows, name, width, has_mask):
    @settings(max_examples=8 if (tile, rows, name, width, has_mask) in QUICK else 16)
    @given(ROWS[rows])
    def check(case):
        shape = case.batch, case.key_heads * case.group, case.queries, width
        query, grad = torch.randn(2, *shape).to(DTYPES[name])
        key, value = torch.randn(2, case.batch, case.key_heads, case.keys, width).to(DTYPES[name])
        arguments = (
            case,
            width**-0.5,
            query,
            key,
            value,
            drawn_mask(case) if has_mask else None,
            grad,
        )
        ours = by_kernels(BY_NAME[tile], name, *arguments)
        eager, exact = (by_aten(dtype, *arguments) for dtype in (torch.float32, torch.float64))
        for got, usual, want in zip(ours, eager, exact, strict=True):
            # Among a few results, eager may be lucky: allow for what rounding a few times does.
            luck = 2**-21 * want.abs().clamp(min=1).norm()
            assert (got - want).norm() <= max(2 * (usual - want).norm(), luck)

    check()


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_and_infinity_spread_as_in_eager(queries):
    case = Case(
        2, 2, 1, queries, 70, False, (0, 0, 0), [(0, 1, 2, 3)] * 5, (True,) * 3, 0, 70, (-1, -1)
    )
    query, grad = torch.randn(2, 2, 2, queries, 64)
    key, value = torch.randn(2, 2, 2, 70, 64)
    key[0, 0, 69, 3], value[0, 1, 2, 5], value[1, 0, 66, 7] = math.nan, math.nan, math.inf
    query[1, 1] *= 100
    arguments = case, 0.125, query, key, value, None, grad
    got, want = by_kernels(TILES[0], "f32", *arguments), by_aten(torch.float32, *arguments)
    torch.testing.assert_close(got[:2], want[:2], equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "queries, keys, causal", [(1, 200, False), (2, 200, True), (130, 200, False), (600, 600, True)]
)
def test_hidden_nan_and_infinity_spread_as_in_eager(queries, keys, causal):
    spoiled = [(n, x) for n in ("query", "key", "value", "grad") for x in (math.nan, math.inf)]
    orders = [(0, 1, 2, 3)] * 5
    case = Case(1, 8, 1, queries, keys, causal, (0, 0, 0), orders, (True,) * 3, 0, keys, (-1, -1))
    query, grad = torch.randn(2, 1, 8, queries, 80).bfloat16()
    key, value = torch.randn(2, 1, 8, keys, 80).bfloat16()
    mask = torch.zeros(1, 1, 1, keys)
    mask[..., : 0 if causal else 130] = -math.inf
    for head, (name, number) in enumerate(spoiled):
        x = {"query": query, "key": key, "value": value, "grad": grad}[name]
        x[0, head, min(110, x.shape[2] - 1), 3] = x[0, head, -1, 5] = number
    arguments = case, 0.125, query, key, value, mask, grad
    got, want = by_kernels(TILES[-1], "bf16", *arguments), by_aten(torch.float32, *arguments)
    # Only backward reads the logsumexp. Where a row's result is NaN, eager's may be infinite.
    want[1].masked_fill_(want[0].isnan().all(-1) & want[1].isposinf(), math.nan)
    for ours, eager in zip(got, want, strict=True):
        torch.testing.assert_close(ours, eager, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_a_step_does_not_read_the_hidden_end_of_a_cache():
    case = Case(1, 1, 1, 1, 200, False, (0, 0, 0), [(0, 1, 2, 3)] * 5, (True,) * 3, 0, 70, (-1, -1))
    query, key, value = (torch.randn(1, 1, n, 80).bfloat16() for n in (1, 200, 200))
    mask = F.pad(torch.zeros(1, 1, 1, 70), (0, 130), value=-math.inf)
    arguments = case, 0.125, query, key, value, mask, query
    want = by_aten(torch.float32, *arguments)[0]
    key[:, :, 128:] = value[:, :, 128:] = math.nan
    torch.testing.assert_close(by_kernels(TILES[-1], "bf16", *arguments)[0], want)


@pytest.mark.parametrize(
    "tile", [t for t in tiles.TILES if t not in tiles.runnable()], ids=lambda t: t.name
)
def test_what_this_cpu_cannot_run_compiles(tile):
    for plan, queries in ((plans.forward, 1), (plans.forward, 99), (plans.backward, 99)):
        kernel, _ = plan(tile, FORMATS["f16"], 32, True, 1, Sizes(heads=1, query_extent=queries))
        assert b"run_task" in library.generate(kernel)
