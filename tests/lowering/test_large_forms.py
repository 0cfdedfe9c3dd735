"""The forms that ops take only from some size on, which `op_db`'s small samples never reach."""

import math

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla.compat import xla
from dynaxla.devices import transfer
from tests.helpers import assert_same, check, on_xla, value_and_grads
from tests.shapes.conftest import _poisoned

MIB = 2**20
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture
def executables(monkeypatch):
    seen, compile_module = [], xla.compile_module

    def recording(*args):
        seen.append(compile_module(*args))
        return seen[-1]

    monkeypatch.setattr(xla, "compile_module", recording)
    return seen


def optimized(executable):
    return executable.hlo_modules()[0].to_string()


def temporaries(executables):
    return max(e.get_compiled_memory_stats().temp_size_in_bytes for e in executables)


def with_ties(*shape):
    x = torch.randn(shape).round(decimals=2)
    for special in (math.nan, math.inf, -math.inf, -0.0):
        x[0].view(-1)[torch.randint(x[0].numel(), (3,))] = special
    return x


def test_scans_are_eagers_to_the_last_bit_and_run_natively(executables):
    def scans(mass, cube, counts):
        totals = mass.cumsum(1), mass.double().cumsum(1), mass.t().cumsum(0), (1 - mass).cumprod(1)
        others = counts.cumsum(1), counts.bfloat16().cummax(1), torch.complex(mass, mass).cumsum(1)
        return totals, others, cube.cumsum(1), cube.double().cumsum(1), cube[..., :3].cumsum(1)

    mass = (torch.randn(4, 5003) * 6).softmax(-1)
    check(scans, mass, torch.randn(3, 50, 21), torch.randint(-9, 9, (4, 5003)), **EXACT)
    entry = optimized(executables[0]).partition("\nENTRY")[2]
    assert "xla_cpu_small_call" in entry
    assert " while(" not in entry


def test_a_running_total_of_logarithms_never_falls():
    x = torch.randn(4, 500) * 6
    got = on_xla(lambda x: x.logcumsumexp(1))(x)
    assert_same(got, x.logcumsumexp(1))
    assert (got.diff() >= 0).all()


def test_sorting_and_selection():
    def ranked(x, wide):
        orders = [
            x.sort(stable=True),
            x.double().sort(stable=True, descending=True),
            x.double().view(-1, 30).sort(stable=True),
            wide.sort(dim=0, stable=True),
        ]
        return orders, x.median(1), x.double().nanmedian(1), x.kthvalue(7).values, wide.median()

    wide = torch.randint(-(2**63), 2**63 - 1, (3000, 3))
    wide[:2] = torch.tensor([[-(2**63)], [2**63 - 1]])
    x = with_ties(4, 2100)
    # Of several NaNs, eager's median may name any.
    x[0, x[0].isnan().nonzero()[1:]] = 0
    check(ranked, x, wide, **EXACT)


@pytest.mark.slow
def test_large_forms_ignore_padding(monkeypatch):
    monkeypatch.setattr(transfer, "allocate_padded", _poisoned)

    def mixture(x, ids, table):
        offsets = torch.arange(x.shape[0]) * 7
        with_last, weights = torch.arange(x.shape[0] + 1) * x.shape[1], x.flatten()
        bags = [
            F.embedding_bag(ids.flatten(), table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(ids.flatten(), table, offsets, mode="max", padding_idx=3),
            F.embedding_bag(ids.flatten(), table, with_last, include_last_offset=True),
        ]
        ranks = ids.sort(stable=True), ids.sort(dim=0, stable=True), x.median(1)
        moved = x.scatter_add(1, ids, x), x[:, ids[0]], x.index_add(1, ids[0], x)
        return bags, ranks, moved, x.cumsum(1), x.cumsum(0), x.sin()

    x, ids = torch.randn(37, 301), torch.randint(50, (37, 301))
    for tensor in (x, ids):
        torch._dynamo.mark_dynamic(tensor, [0, 1])
    check(
        mixture, x, ids, torch.randn(50, 70), options={"buckets": [40, 320]}, rtol=1e-4, atol=1e-3
    )


def test_a_small_loop_reads_a_tensor_before_a_later_op_overwrites_it():
    def read_then_write(x, places):
        def step(i, total):
            return i + 1, total + x.gather(0, i[None])[0]

        _, total = torch.while_loop(lambda i, _: i < 64, step, (places[0] * 0, x[0] * 0))
        return x.index_add(0, places, x.flip(0)), total, x.cumsum(0)

    check(read_then_write, torch.randn(64), torch.arange(64))


@pytest.mark.slow
def test_embedding_bag_never_stores_a_row_for_each_id(executables):
    def bags(table, ids, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("sum", "mean", "max")]

    # The rows of these ids would take 20 MiB.
    inputs = torch.randn(300, 100), torch.randint(300, (50_000,)), torch.arange(0, 50_000, 97)
    check(bags, *inputs, grad=True, rtol=1e-4, atol=1e-3)
    assert temporaries(executables) < 6 * MIB


def test_distances_never_store_their_differences(executables):
    def distances(a, b):
        return torch.cdist(a, b, p=1), torch.cdist(a, b, p=3), F.pdist(a)

    # The differences would take 22 MiB.
    check(distances, torch.randn(300, 64), torch.randn(300, 64), grad=True, rtol=1e-4, atol=1e-3)
    assert temporaries(executables) < 4 * MIB


def test_a_pooled_constant_is_computed_when_the_program_runs(executables):
    def counts(x):
        ones = torch.ones_like(x)
        return x / F.avg_pool2d(ones, 7, 1, 3), x / F.conv2d(
            ones, torch.ones(1, 2, 7, 7), padding=3
        )

    check(counts, torch.randn(1, 2, 32, 32))
    assert " reduce-window(" in optimized(executables[0])


def test_the_code_of_max_pooling_does_not_grow_with_its_kernel():
    def pool(x, kernel):
        geometry = {"stride": (1, 2), "padding": 3, "dilation": (1, 2), "ceil_mode": True}
        return F.max_pool2d(x, kernel, return_indices=True, **geometry)

    x, lines = with_ties(2, 2, 40, 70), []
    for kernel in (7, 31):
        torch._dynamo.reset()
        explanation = dynaxla.explain(pool, x, kernel)
        assert not explanation.fallbacks
        assert_same(explanation.result, pool(x, kernel))
        lines.append(explanation.stablehlo.count("\n"))
    assert lines[1] <= lines[0] + 10


@pytest.mark.slow
def test_gradients_of_resampling_in_either_layout():
    def resampled(x, grid):
        edges = [F.pad(x, (3, 0, 2, 4), mode) for mode in ("reflect", "replicate")]
        return edges, F.interpolate(x, scale_factor=2), F.grid_sample(x, grid, align_corners=False)

    def both(x, y, grid):
        return resampled(x, grid), resampled(y, grid)

    x, grid = torch.randn(2, 8, 24, 25), torch.randn(2, 9, 7, 2)
    inputs = x, x.contiguous(memory_format=torch.channels_last), grid
    got, want = (value_and_grads(f, *inputs) for f in (on_xla(both), both))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_large_transpose_has_a_loop_of_its_own(executables):
    check(lambda x, bias: (x.relu().T + bias).contiguous(), torch.randn(300, 200), torch.randn(300))
    [moving] = [body for body in optimized(executables[0]).split("\n\n") if " copy(" in body]
    assert "broadcast(" not in moving and "bitcast(" not in moving


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8, torch.bool])
def test_large_transposes_move_the_right_elements(dtype):
    def moves(x):
        there_and_back = x.mT.reshape(6, 7, 5, 41).permute(2, 0, 3, 1)
        results = x.permute(2, 1, 0), x[None].permute(1, 3, 0, 2), there_and_back, x.mT[:, 1:]
        return [y.contiguous() for y in results]

    check(moves, torch.randint(0, 3, (6, 41, 35)).to(dtype), **EXACT)


def test_a_batch_of_small_products_is_shared_among_threads(executables):
    a, b = with_ties(24, 64, 48), torch.randn(24, 48, 64)
    check(torch.bmm, a, b, rtol=1e-4, atol=1e-4)
    [kernel] = [body for body in optimized(executables[0]).split("\n\n") if " dot(" in body]
    assert " multiply(" in kernel


def test_remainders_of_large_tensors_are_exact():
    def remainders(a, b):
        return a.fmod(b), a % b, a % 0.1, a // b

    a, b = torch.randn(70, 70) * 1000, torch.randn(70, 70).exp() * torch.randn(70).sign()
    a[0], a[1, :2] = b[0] * torch.arange(70), torch.tensor([0.0, -0.0])
    fast = on_xla(remainders)
    for pair in [
        (1, 1),
        (1e30, 3),
        (math.inf, 1),
        (1, 0),
        (1, math.inf),
        (math.nan, 1),
        (3e36, 2e36),
    ]:
        a[2, 0], b[2, 0] = pair
        got, want = fast(a, b), remainders(a, b)
        assert_same(got, want, **EXACT)
        assert torch.equal(got[0].nan_to_num().signbit(), want[0].nan_to_num().signbit())


@pytest.mark.parametrize("length", [8192, 12544, 8209])
def test_a_long_sum_to_few_results(length):
    a, b = with_ties(length, 24), torch.randn(length, 40)
    check(lambda a, b: a.T @ b, a, b, rtol=1e-4, atol=1e-3)
    is_split = "x24x40xf32" in dynaxla.explain(lambda a, b: a.T @ b, a, b).stablehlo
    assert is_split == (length != 8209), "a prime length has no equal runs"


def test_what_is_made_of_broadcasts_is_not_transposed(executables):
    def scaled(x, rows, columns):
        return x + (rows[:, None] * columns).T.contiguous()

    check(scaled, torch.randn(200, 300), torch.randn(300), torch.randn(200))
    assert temporaries(executables) < 200 * 300
