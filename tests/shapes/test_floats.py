"""A Python float that changes is an operand: two graphs serve every value."""

import copy

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from tests.helpers import assert_same, fails_on_oldest_torch, on_xla, slow_except, value_and_grads

VALUES = [0.1 + 0.037 * i for i in range(20)]
USES = {
    "arithmetic": lambda x, y, f: (x + f, f + x, x - f, f - x, x * f, f * x, x / f, f / y),
    "derived": lambda x, y, f: x * (1 - f**2) + y / (f * 3),
    "comparison": lambda x, y, f: torch.where(x > f, x, y) * (f < y),
    "alpha": lambda x, y, f: (torch.add(x, y, alpha=f), x.sub(y, alpha=f), x.add(f, alpha=2)),
    "value": lambda x, y, f: (x.addcmul(x, y, value=f), torch.addcdiv(x, x, y, value=-f)),
    "clamp": lambda x, y, f: (x.clamp(-f, f), x.clamp(min=f), torch.clamp(x, -1, f)),
    "pow": lambda x, y, f: (y**f, f**x, torch.pow(y, f)),
    "lerp": lambda x, y, f: torch.lerp(x, y, f),
    "activations": lambda x, y, f: (F.leaky_relu(x, f), F.elu(x, alpha=f), F.hardtanh(x, -f, f)),
    "masked_fill": lambda x, y, f: (x.masked_fill(x > 0, f), torch.where(x > 0, y, f)),
    "where method": lambda x, y, f: x.where(y > 1, f),
    "full": lambda x, y, f: x * torch.full((4,), f) + torch.full_like(y, f) + x.new_full((1,), f),
    "in place": lambda x, y, f: (x * 2).mul_(f).add_(y, alpha=f).clamp_(max=f),
    "tensor": lambda x, y, f: x * torch.tensor(f),
}


SPECIALIZED = fails_on_oldest_torch("specializes a float that is used only after arithmetic on it")


@pytest.mark.parametrize(
    "use", [pytest.param(use, marks=SPECIALIZED) if use == "derived" else use for use in USES]
)
@pytest.mark.parametrize("training", slow_except([False, True], False))
def test_twenty_values_need_two_graphs(use, training):
    fn, x, y = USES[use], torch.randn(3, 4), torch.rand(3, 4) + 0.5
    fast = on_xla(fn)
    for f in VALUES:
        if training:
            torch.testing.assert_close(value_and_grads(fast, x, y, f), value_and_grads(fn, x, y, f))
        else:
            assert_same(fast(x, y, f), fn(x, y, f))
    assert dynaxla.stats().graphs == 2
    # Two backward graphs may be alike, and then share an executable through the disk cache.
    assert dynaxla.stats().xla_compiles + dynaxla.stats().disk_hits == (4 if training else 2)


def test_the_gradient_follows_a_changing_float():
    test_twenty_values_need_two_graphs("arithmetic", training=True)


def test_floats_that_dynamo_specializes_are_never_stale():
    """Dynamo fixes these two before any backend sees the graph."""

    def fn(x, f):
        kept = F.dropout(torch.ones_like(x), f).amax()
        return kept, F.scaled_dot_product_attention(x, x, x, scale=f)

    fast, x = on_xla(fn), torch.randn(2, 2, 8, 8)
    for f in (0.1, 0.2, 0.4, 0.2):
        assert_same(fast(x, f), fn(x, f))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_float_is_rounded_where_eager_rounds_it(dtype):
    def fn(x, f):
        return x * f, x.clamp(min=f), x[0] * f, (f + 1e-9 - f) * 1e9 * x

    fast, x = on_xla(fn), (torch.randn(8) * 9).to(dtype)
    for f in VALUES[:4]:
        assert_same(fast(x, f), fn(x, f))
    assert dynaxla.stats().graphs == 2


@torch.library.custom_op("floats::add", mutates_args=[])
def misnamed_add(x: torch.Tensor, f: float) -> torch.Tensor:
    return x - f


misnamed_add.register_fake(lambda x, f: torch.empty_like(x))


def test_custom_op_is_not_taken_for_the_op_of_its_name():
    fast = on_xla(lambda x, f: torch.ops.floats.add(x, f) * 2, fallback="allow")
    assert [fast(torch.zeros(()), f).item() for f in (0.5, 1.5, 2.5)] == [-1, -3, -5]


def test_computed_float_comes_back_as_a_python_float():
    def fn(x, f):
        return x * f, f * 2 + 1

    fast, x = on_xla(fn), torch.ones(2)
    for f in VALUES[:4]:
        got = fast(x, f)[1]
        assert type(got) is float
        assert got == f * 2 + 1


@pytest.mark.parametrize("foreach", slow_except([False, True], True))
@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, pytest.param(torch.optim.SGD, marks=SPECIALIZED)]
)
def test_optimizer_under_a_schedule_stops_compiling(kind, foreach):
    model = torch.nn.Linear(4, 3)
    reference = copy.deepcopy(model)
    optimizers = [kind(m.parameters(), lr=0.05, foreach=foreach) for m in (model, reference)]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, 60) for o in optimizers]
    steps = on_xla(lambda: optimizers[0].step(), fullgraph=False), optimizers[1].step
    for index in range(50):
        x = torch.randn(5, 4)
        for m, step, schedule in zip((model, reference), steps, schedules, strict=True):
            m.zero_grad()
            m(x).square().sum().backward()
            step()
            schedule.step()
        if index == 2:
            settled = dynaxla.stats()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    final = dynaxla.stats()
    assert (final.graphs, final.xla_compiles) == (settled.graphs, settled.xla_compiles)
    assert final.executions >= 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_float_before_a_tensor_rounds_as_a_constant_does(dtype):
    def reflected(x, f):
        rebound = f
        rebound /= x
        return f / x, rebound, torch.div(f, x), f // x, f % x, f - x, f * x

    x, fast = torch.linspace(1, 60, 64).to(dtype), on_xla(reflected)
    for f in (1.7, 0.9, 1.7):
        assert_same(fast(x, f), reflected(x, f), rtol=0, atol=0)
    assert dynaxla.stats().graphs == 2
