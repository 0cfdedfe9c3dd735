"""Denormals are kept as in eager, and flushed where `torch.set_flush_denormal` says so."""

import concurrent.futures
import contextlib
import math

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla.kernels import float_mode
from tests.helpers import assert_same, check, on_xla

EXACT = {"rtol": 0, "atol": 0}
SMALLEST = 2.0**-149


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    # OpenMP's threads take over the mode of the thread that starts them.
    torch.ones(1 << 17).exp()
    yield
    torch.set_num_threads(before)


@contextlib.contextmanager
def flushing():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def denormals(*shape):
    """Their sums are exact, in any order."""
    return torch.randint(1, 100, shape) * SMALLEST


def log_of_softmax(x):
    return x.softmax(0).log()


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_an_unlikely_class_has_a_finite_logarithm(kernels):
    check(log_of_softmax, torch.tensor([0.0, -90.0]), options={"kernels": kernels})


def test_arithmetic_comparisons_and_conversions():
    def program(x, wide):
        narrow = [x.bfloat16(), (x.bfloat16() * 2).float(), (x * 1e34).half().float()]
        casts = [x.double(), (x.double() * 3).float(), x.bool(), *narrow]
        order = [x > 0, x == x.flip(0), x.sign(), x.relu(), x.max(), x.argmin(), x.sort().values]
        scaled = [x * 3, x / 3, x * 1e30, x / x.flip(0), x.abs().sqrt(), x.ceil(), x.cumsum(0)]
        scaled += [*x.frexp(), *wide.frexp()]
        return *casts, *order, *scaled, wide + wide, wide / 3, wide > 0, wide.sum(), x[:2].prod()

    x = torch.tensor([1e-20, 1e-21, 1e-39, -3e-40, SMALLEST, 0.0])
    check(program, x, torch.tensor([1e-310, 5e-324], dtype=torch.float64), rtol=2e-7, atol=0)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_the_pools_threads_keep_them_too(two_threads, kernels):
    def program(x, ones):
        window = ones[:4, :36].reshape(4, 1, 6, 6)
        heavy = [x @ ones, F.linear(x[:4], ones), F.conv2d(x[None, None], window)]
        # So many independent loops that XLA deals them out, in no fixed order.
        return x * 2, x.sum(0), x.sum(1), *heavy, *(x[: 8 + k] * k for k in range(2, 14))

    x, ones = denormals(384, 384), torch.ones(384, 384)
    fast = on_xla(program, kernels=kernels)
    want = [y.float() for y in program(x.double(), ones.double())]
    for _ in range(5):
        assert all(map(torch.equal, fast(x, ones), want))


def test_each_call_follows_its_own_threads_mode_and_leaves_it_alone(two_threads):
    fast, x = on_xla(lambda x: x * 2), denormals(1 << 18)
    kept = (x * 2).view(torch.int32)

    def call(flushes):
        with flushing() if flushes else contextlib.nullcontext():
            bits = fast(x).view(torch.int32)
            assert float_mode.is_flushing() == flushes
        assert torch.equal(bits, kept * (not flushes))

    for flushes in (False, True, False):
        call(flushes)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(call, [False, True] * 10))
    assert dynaxla.stats().xla_compiles == 2


def test_jax_goes_on_flushing():
    x = denormals(1 << 18)
    check(lambda x: x * 2, x, **EXACT)
    assert not np.asarray(jax.jit(lambda x: x * 2)(x.numpy())).any()


def test_constants():
    def program(x):
        steps = torch.arange(3000.0)
        tables = [0.5 ** (steps / 16), (-steps / 25).exp(), steps * 1e-22 * 1e-21]
        listed = torch.tensor([1e-20, 2e-20] * 50) * 1e-20
        return x + 3e-40, x + 4e-40, x > 0, x > 2e-40, listed + x[0], *(t + x[0] for t in tables)

    check(program, torch.tensor([0, 1e-40]), rtol=1e-6, atol=SMALLEST)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_and_log_of_large_arrays_over_their_whole_range(dtype):
    info = torch.finfo(dtype)
    edges = torch.tensor([0, -0.0, 1, -1e9, 1e9, info.min, math.inf, -math.inf, math.nan])
    x = torch.cat([torch.linspace(-2.1, 1.1, 1 << 16).double() * math.log(info.max), edges])
    y = torch.cat([x.exp(), torch.linspace(0.5, 2, 1 << 14), edges])
    tolerance = {"rtol": 2 * info.eps, "atol": info.tiny * info.eps}
    check(lambda x, y: (x.exp(), y.log(), y.log2()), x.to(dtype), y.to(dtype), **tolerance)


def test_complex_exp_and_log():
    z = torch.tensor([-90 + 1j, 1e-40 + 2e-40j, 2 - 1j])
    check(lambda z: (z.exp(), z.log()), z, rtol=1e-6, atol=2 * SMALLEST)


def test_gradients_of_losses_and_norms():
    def program(logits, small):
        loss = F.cross_entropy(logits, torch.tensor([0]))
        return loss, logits.logsumexp(1), F.rms_norm(small, [2], eps=0.0)

    arguments = torch.tensor([[0.0, -90.0, -95.0]]), torch.tensor([3e-20, 4e-20])
    fast = on_xla(program)
    grads = []
    for function in (fast, program):
        logits = arguments[0].clone().requires_grad_()
        loss, total, normed = function(logits, arguments[1])
        grads.append((torch.autograd.grad(loss + total, logits), normed))
    assert_same(*grads, rtol=1e-5, atol=2 * SMALLEST)


def test_a_bundle_and_a_jax_function(tmp_path):
    x, small = torch.tensor([0.0, -90.0]), denormals(4)
    dynaxla.export(log_of_softmax, (x,)).save(tmp_path / "bundle")
    bundle, double = dynaxla.load(tmp_path / "bundle"), dynaxla.from_jax(lambda x: x * 2)
    assert_same(bundle(x), log_of_softmax(x))
    assert torch.equal(double(small), small * 2)
    with flushing():
        flushed = bundle(x), double(small)
    assert flushed[0][1] == -math.inf and not flushed[1].any()


@pytest.mark.parametrize("architecture", float_mode.KEEPERS)
def test_the_calls_compile_for(architecture):
    assert float_mode.ON_POOL.encode() in float_mode.generate(architecture)
