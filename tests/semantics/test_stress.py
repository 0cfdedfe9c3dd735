"""Programs that once gave a wrong value in silence, or crashed the process."""

import copy
import ctypes
import gc
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import dynaxla
from tests.helpers import assert_same, check, on_xla, value_and_grads


def shifted_writes(x):
    rows, columns, scattered, filtered, twice = x * 2, x * 3, x * 4, x.clone(), x.t() * 5
    rows[1:] = rows[:-1].clone()
    columns[:, 1:] = columns[:, :-1].clone()
    scattered[torch.arange(1, len(x))] = scattered[:-1].clone()
    filtered[:, 1:] = filtered[:, 1:] - 0.5 * filtered[:, :-1]
    twice[1:] = twice[:-1].clone()
    twice[:, 2:] = twice[:, :-2].flip(0)
    return rows[None], columns.flatten() + 1, scattered[:, None], filtered[:, None], twice[None]


def test_a_write_never_reads_what_it_has_just_written():
    fast, bundle = on_xla(shifted_writes), dynaxla.export(shifted_writes, torch.ones(6, 5))
    for shape in ((6, 5), (9, 7), (11, 6)):
        x = torch.randn(shape)
        assert_same(fast(x), shifted_writes(x), rtol=0, atol=0)
    x = torch.randn(6, 5)
    assert_close(bundle(x), shifted_writes(x), rtol=0, atol=0)


def test_a_new_row_of_a_cache_is_not_stored_apart():
    def append(cache, row):
        return cache.slice_scatter(row * 2, 0, 3, 4)

    report = dynaxla.explain(on_xla(append), torch.ones(8, 4), torch.ones(1, 4))
    assert "dynamic_update_slice" in report.stablehlo and "barrier" not in report.stablehlo


def products_and_sums(a, b):
    leaky = F.leaky_relu(a, 0.3)
    return (
        (a * a - b * b).sqrt(),
        a * 0.3 + b,
        -(a * b).t() + a.t(),
        a**2 - b**2,
        leaky - F.leaky_relu(b, 0.3),
        torch.stack([a * a, -(b * b)]).sum(0),
        torch.where(a > 0, a * 1.1, b) + 1,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_round_before_they_are_added(dtype):
    a = torch.randn(33, 17, dtype=dtype)
    check(products_and_sums, a, a.clone(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_products_that_cannot_be_nan_round_too(dtype):
    def differences(x):
        scaled, steps = x * 0.3, torch.arange(x.shape[1]) * 0.7
        return scaled - scaled.flip(0), scaled - scaled.amax(0), steps + x * 1.1

    x = torch.randint(0, 7, (33, 17)).to(dtype)
    check(differences, x, rtol=0, atol=0)
    assert_close(dynaxla.export(differences, x)(x), differences(x), rtol=0, atol=0)


def test_a_value_equals_itself_wherever_it_is_recomputed():
    def pooled(a, b, c):
        product = a * b
        score, scaled = product + c, a * 3e10
        raised = (scaled - scaled.amax(-1, keepdim=True)).exp()
        return (
            score.amax(0) + (product * score).sum(0),
            product.abs().log1p().amax(1),
            raised.detach(),
        )

    fast = on_xla(pooled)
    for _ in range(10):
        inputs = [torch.randn(9, 7) for _ in range(3)]
        got, want = value_and_grads(fast, *inputs), value_and_grads(pooled, *inputs)
        assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.fixture
def restored_settings():
    yield
    torch.set_default_dtype(torch.float32)
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True


def test_the_default_dtype_is_in_the_key(restored_settings):
    x, fast = torch.tensor([16777217]), on_xla(lambda x: x == 16777216.0)
    assert fast(x).item()
    torch.set_default_dtype(torch.float64)
    assert not fast(x).item()


def test_deterministic_mode_fills_uninitialized_memory(restored_settings):
    def empties(x):
        return [
            torch.empty_like(x, dtype=t) for t in (x.dtype, torch.int8, torch.bool, torch.cfloat)
        ]

    x, fast = torch.ones(3), on_xla(empties)
    assert not fast(x)[0].any()
    torch.use_deterministic_algorithms(True)
    assert_same(fast(x), empties(x))
    torch.utils.deterministic.fill_uninitialized_memory = False
    assert not fast(x)[0].any()


def test_replaying_errors_in_threads_leaves_the_generator_alone():
    fast, x = on_xla(lambda x, i: (F.dropout(x, 0.5) + torch.rand(len(x)))[i]), torch.ones(99_999)
    fast(x, torch.tensor([0]))
    torch.manual_seed(7)
    seeds = []

    def fail():
        for _ in range(10):
            with pytest.raises(IndexError):
                fast(x, torch.tensor([10**7]))
            seeds.append(torch.initial_seed())

    threads = [threading.Thread(target=fail) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seeds == [7] * 30


def test_gradients_without_ordinary_memory():
    x, fast = torch.randn(4, requires_grad=True), on_xla(lambda x: x.sin() * 2)
    for _ in range(3):
        assert not torch.autograd.grad(fast(x).sgn().sum(), x)[0].any()
    assert not dynaxla.stats().fallback_ops
    want = (2 * x.cos()).diag()
    assert_close(torch.autograd.grad(fast(x), x, torch.eye(4), is_grads_batched=True)[0], want)
    assert dynaxla.stats().fallback_ops


def test_a_freed_storage_is_an_error():
    x, fast = torch.ones(64), on_xla(lambda x: x + 1)
    for _ in range(3):
        fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        fast(x)


@pytest.fixture
def mapped(tmp_path):
    model = torch.nn.Linear(64, 64).requires_grad_(False)
    save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    assert model.weight.data_ptr() % 64
    return model


@pytest.mark.parametrize("view_of", [torch.Tensor.numpy, np.from_dlpack, lambda w: w[1:].numpy()])
def test_a_weight_that_numpy_views_stays_where_it_is(mapped, view_of):
    view, x, fast = view_of(mapped.weight), torch.ones(64), on_xla(mapped)
    for _ in range(3):
        mapped.weight.add_(1)
        assert_close(fast(x), mapped(x), rtol=1e-4, atol=1e-4)
        assert np.array_equal(view[-1], mapped.weight[-1].tolist())


def test_realigning_keeps_the_old_memory_for_a_running_kernel(mapped):
    want = mapped.weight.clone()
    old = (ctypes.c_float * 64).from_address(mapped.weight.data_ptr())
    on_xla(mapped)(torch.ones(64))
    gc.collect()
    assert mapped.weight.data_ptr() % 64 == 0
    assert list(old) == want[0].tolist()


def test_a_bundle_can_be_copied_after_a_call():
    x = torch.ones(2, 4)
    bundle = dynaxla.export(torch.nn.Linear(4, 3), (x,))
    assert_close(bundle(x), copy.deepcopy(bundle)(x))
