"""Padding is invisible."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dynaxla
from tests.helpers import assert_same, on_xla, slow_except, value_and_grads


def dynamic(*shape, axes=(0, 1)):
    x = torch.randn(*shape)
    for axis in axes:
        torch._dynamo.mark_dynamic(x, axis)
    return x


def write_rows(x):
    y = x.clone()
    y[1:, ::2] = x[:-1, ::2] * 2
    y[-1] = 0.5
    return y


def labels_of(x):
    return (x.detach().abs() * 100).long() % x.shape[-1]


# Each keeps the rank at three, and the first two axes at two or more.
STEPS = {
    "pointwise": lambda x: x.tanh() * x.shape[1],
    "transpose": lambda x: x.transpose(0, 1),
    "softmax": lambda x: x.softmax(1),
    "centre": lambda x: x - x.mean((0, 1), keepdim=True),
    "extrema": lambda x: x + x.amax(0) - x.amin(1, keepdim=True),
    "linear": lambda x: F.linear(x, torch.arange(16.0).view(4, 4).sin()),
    "gram": lambda x: (x @ x.transpose(1, 2)).tanh() @ x,
    "merged sum": lambda x: x + x.flatten(0, 1).sum(0),
    "merged scan": lambda x: x.flatten(0, 1).cumsum(0).view(x.shape),
    "regroup": lambda x: x.reshape(x.shape[1], x.shape[0], 4),
    "mixed layouts": lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(x.shape),
    "flat argmax": lambda x: x + x.argmax() / x.numel(),
    "cat": lambda x: torch.cat([x, x[:, :1] * 2, x[:, 1:]], 1),
    "flip": lambda x: x.flip(0, 1),
    "from the end": lambda x: x * x[-1:] + x[:, -2:].sum(1, keepdim=True),
    "pad": lambda x: F.pad(x, (0, 0, 2, -1, 0, 1), value=0.25),
    "write": write_rows,
    "arange": lambda x: x + torch.arange(x.shape[1]).view(-1, 1) / 8,
    "index": lambda x: x[torch.arange(x.shape[0]).flip(0) - x.shape[0]],
    "gather": lambda x: x.gather(2, labels_of(x)),
    "scatter": lambda x: x.scatter_add(1, labels_of(x) % 2, x),
    "embedding": lambda x: F.embedding(labels_of(x)[..., 0], x[0, :1].repeat(4, 1).cumsum(0)),
    "integer division": lambda x: x + 7 // (labels_of(x) + 1),
    "layer norm": lambda x: F.layer_norm(x, (4,), x[0, 0], x[0, 1], eps=0.1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True)[0],
    "cross entropy": lambda x: x * F.cross_entropy(x.flatten(0, 1), labels_of(x)[..., 0].flatten()),
    "triangle": lambda x: x.permute(2, 0, 1).tril().permute(1, 2, 0),
    "convolution": lambda x: F.conv1d(x.mT, torch.arange(48.0).view(4, 4, 3).sin(), padding=1).mT,
}


@pytest.mark.parametrize("name", slow_except(STEPS, *list(STEPS)[::2]))
def test_one_executable_serves_all_sizes(name):
    def fn(x):
        return STEPS[name](x * 2)

    fast = on_xla(fn, buckets=[8])
    for shape in ((4, 5), (6, 7), (3, 8), (8, 3)):
        x = dynamic(*shape, 4)
        got, want = fast(x.requires_grad_()), fn(x)
        assert_same(got, want, rtol=1e-4, atol=1e-5)
        cotangent = torch.randn_like(want)
        grads = [torch.autograd.grad(out, x, cotangent) for out in (got, want)]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    assert dynaxla.stats().xla_compiles == 2 * dynaxla.stats().graphs


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=4),
    st.lists(st.tuples(st.integers(3, 12), st.integers(3, 12)), min_size=2, max_size=3),
)
def test_bucketed_execution_equals_exact_execution(names, shapes):
    def fn(x):
        for name in names:
            x = STEPS[name](x)
        return x

    torch._dynamo.reset()
    torch.manual_seed(0)
    padded, exact = on_xla(fn, buckets=[13]), on_xla(fn, shapes="exact")
    for shape in shapes:
        x = torch.randn(*shape, 4, dtype=torch.float32)
        for axis in (0, 1):
            torch._dynamo.maybe_mark_dynamic(x, axis)
        assert_same(padded(x), exact(x), rtol=1e-4, atol=1e-4)


def test_size_that_never_changes_is_not_padded(monkeypatch):
    monkeypatch.setattr("dynaxla.devices.transfer.allocate_padded", None)
    fast = on_xla(lambda x: x.softmax(0), dynamic=True)
    for _ in range(3):
        x = torch.randn(5, 7)
        assert_same(fast(x), x.softmax(0))
    assert dynaxla.stats().xla_compiles == 1


def test_exact_shapes_compile_once_for_each_size():
    fast = on_xla(lambda x: x.sum(0), dynamic=True, shapes="exact")
    for rows in (3, 4, 5, 4, 3):
        x = torch.randn(rows, 2)
        assert_same(fast(x), x.sum(0))
    assert (dynaxla.stats().graphs, dynaxla.stats().xla_compiles) == (1, 3)


def test_stated_buckets_are_used_and_sizes_beyond_them_still_work():
    fast = on_xla(lambda x: x.sum(0), buckets=[4, 10])
    for rows, compiles in ((3, 1), (4, 1), (5, 2), (10, 2), (2, 2), (11, 3)):
        x = dynamic(rows, 2, axes=[0])
        assert_same(fast(x), x.sum(0))
        assert dynaxla.stats().xla_compiles == compiles


def test_op_without_a_padding_rule_keeps_only_its_symbol_exact():
    def fn(x):
        return torch.fft.rfft(x, dim=1).abs().sum(0)

    fast = on_xla(fn, buckets=[8])
    for shape, compiles in (((3, 6), 1), ((5, 6), 1), ((5, 8), 2)):
        x = dynamic(*shape)
        assert_same(fast(x), fn(x))
        assert dynaxla.stats().xla_compiles == compiles


def test_random_draws_do_not_depend_on_the_bucket():
    def draw(**options):
        fast, x = on_xla(lambda x: F.dropout(x.flatten(0, 1)), **options), dynamic(3, 5, 4)
        x.fill_(1)
        torch.manual_seed(1)
        return fast(x)

    assert torch.equal(draw(buckets=[8]), draw(shapes="exact"))


def test_only_true_indices_raise():
    fast, table = on_xla(F.embedding, buckets=[8]), torch.randn(5, 2)
    ids = torch.tensor([0, 4, 2])
    torch._dynamo.mark_dynamic(ids, 0)
    assert_same(fast(ids, table), table[ids])
    with pytest.raises(IndexError):
        fast(torch.tensor([0, 4, 2, 1, 5]), table)


def test_write_back_covers_only_the_true_region():
    fast, whole = on_xla(lambda x: x.add_(1), buckets=[8], dynamic=True), torch.zeros(10)
    for length in (3, 5):
        fast(whole[:length])
    assert whole.tolist() == [2, 2, 2, 1, 1, 0, 0, 0, 0, 0]


def test_sizes_as_operands_and_outputs():
    def fn(x, n):
        rows = x.shape[0]
        return torch.tensor([rows, n]), x[:1].expand(n, -1) + 1, torch.arange(rows) * n, rows * n

    fast = on_xla(fn, dynamic=True)
    for rows, n in ((3, 4), (5, 9), (6, 2), (7, 5)):
        x = torch.randn(rows, 2)
        assert_same(fast(x, n), fn(x, n))
    assert (dynaxla.stats().graphs, dynaxla.stats().xla_compiles) == (1, 2)


def test_backend_adds_no_guard_that_aot_eager_lacks():
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x).flatten(1).log_softmax(1)

    with torch._dynamo.config.patch(error_on_recompile=True):
        fast = on_xla(fn)
        for length in (3, 8, 16, 17, 64, 129):
            x = dynamic(2, 2, length, 4, axes=[2])
            assert_same(value_and_grads(fn, x)[0], fast(x))


def test_symbol_guard_limit_is_honoured():
    def fn(x):
        for limit in (20, 19, 18):
            x = x + 1 if x.shape[0] < limit else x
        return x

    with torch.fx.experimental._config.patch(symbol_guard_limit_before_specialize=2):
        fast = on_xla(fn, dynamic=True)
        for rows in (3, 4, 5):
            assert_same(fast(torch.ones(rows)), fn(torch.ones(rows)))
    assert dynaxla.stats().graphs == 3
