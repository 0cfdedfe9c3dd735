"""torch modules inside JAX, against eager's values and gradients."""

import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import dynaxla


def close(got, want, tolerance=1e-5):
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=tolerance, atol=tolerance)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout()
        self.norm.running_mean.normal_()
        self.plain = torch.randn(4)

    def forward(self, ids, extra, *, scale=1.0):
        x = StraightThrough.apply(self.embed(ids) * 4) + extra["shift"] * self.plain
        x = nn.functional.max_pool1d(self.norm(x.mT), 2).mT
        logits = self.head(self.dropout(x)) * scale
        return {"logits": logits, "best": logits.argmax(-1), "ids": ids, "none": None}


def test_values_and_gradients_at_two_sizes():
    model = Model().eval()
    example = torch.randint(7, (2, 4)), {"shift": torch.randn(4)}
    params, apply = dynaxla.to_jax(model, example, {"scale": 0.5})
    assert list(params) == [name for name, _ in model.named_parameters()]

    def loss(params, shift, ids):
        result = apply(params, ids, {"shift": shift}, scale=0.5)
        return jnp.sin(result["logits"]).sum(), result

    for shape in ((2, 4), (3, 6)):
        ids, shift = torch.randint(7, shape), torch.randn(4, requires_grad=True)
        model.train()  # The conversion keeps the mode that it found.
        step = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
        (grads, of_shift), got = step(params, shift.detach().numpy(), ids.numpy())
        assert model.dropout.training
        model.eval().zero_grad()
        want = model(ids, {"shift": shift}, scale=0.5)
        want["logits"].sin().sum().backward()
        assert got.pop("none") is None
        for name, value in got.items():
            close(value, want[name])
        close(of_shift, shift.grad, 1e-4)
        for name, p in model.named_parameters():
            close(grads[name], p.grad if p.requires_grad else torch.zeros_like(p), 1e-4)
    assert jnp.isnan(loss(params, jnp.zeros(4), jnp.full(shape, 7))[0])
    with pytest.raises(KeyError, match=r"lacks embed\.weight"):
        apply({}, ids, {"shift": shift})


def test_dropout_takes_a_key():
    model, x = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.25)), torch.randn(64, 8)
    params, apply = dynaxla.to_jax(model, (x,))
    assert model[0].num_batches_tracked == 0
    with pytest.raises(TypeError, match="rng="):
        apply(params, x.numpy())
    first, again, other = (apply(params, x.numpy(), rng=jax.random.key(n)) for n in (0, 0, 1))
    kept = np.asarray(first != 0)
    assert (first == again).all() and (first != other).any() and 0.65 < kept.mean() < 0.85
    close(first, model[0](x) * torch.tensor(kept) / 0.75)
    grads = jax.grad(lambda params: apply(params, x.numpy(), rng=jax.random.key(0)).sum())(params)
    close(grads["0.bias"], torch.tensor(kept).sum(0) / 0.75)


def test_dtypes_survive():
    model, x = nn.Linear(3, 2).double(), torch.randn(4, 3, dtype=torch.float64)
    params, apply = dynaxla.to_jax(model, (x,))
    close(apply(params, x.numpy()), model(x), 1e-14)
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match="enable_x64"):
            transform(apply)(params, x.numpy())
    with jax.enable_x64(True):
        grads = jax.jit(jax.grad(lambda params: apply(params, x.numpy()).sum()))(params)
    close(grads["weight"], x.sum(0).expand(2, 3), 1e-14)
    assert not jax.config.jax_enable_x64
    params, apply = dynaxla.to_jax(model.bfloat16(), (x.bfloat16(),))
    got = apply(params, x.bfloat16())
    assert got.dtype == jnp.bfloat16
    close(got.astype(jnp.float32), model(x.bfloat16()).float(), 1e-2)


def test_a_function_under_vmap_and_what_has_no_rule():
    x = torch.randn(3, 4)
    params, apply = dynaxla.to_jax(lambda x: x.softmax(0)[0], (x[0],))
    want = torch.func.vmap(torch.func.grad(lambda x: x.softmax(0)[0]))(x)
    close(jax.vmap(jax.grad(apply, 1), (None, 0))(params, jnp.asarray(x.numpy())), want)
    with pytest.raises(dynaxla.DynaxlaError, match="branches on a tensor's value"):
        dynaxla.to_jax(lambda x: x if x.sum() > 0 else -x, (x,))
    with pytest.raises(dynaxla.FallbackError, match=r"cannot convert aten\.linalg_eig"):
        dynaxla.to_jax(torch.linalg.eig, (torch.eye(2),))


def test_a_64_bit_result_never_wraps():
    small, large = np.int32([-5, 1]), np.int32([-5, 100_000])
    params, apply = dynaxla.to_jax(lambda x: (x * 50_000 + 15_000).max(), (torch.tensor([1, 2]),))
    for run in (apply, jax.jit(apply)):
        assert (run(params, small).item(), run(params, small).dtype) == (65_000, jnp.int32)
        assert run(params, -abs(small)).item() == -35_000
    assert apply(params, large).item() == 5_000_015_000
    assert jax.vmap(apply, (None, 0))(params, np.stack([small] * 2)).tolist() == [65_000] * 2
    with pytest.raises(Exception, match="does not fit in 32 bits"):
        jax.jit(apply)(params, large).item()
    with jax.enable_x64(True):
        assert jax.jit(apply)(params, large).item() == 5_000_015_000


def test_64_bit_buffers_constants_and_arguments_keep_their_bits():
    class Hash(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.tensor(2**40 + 3))
            self.register_buffer("near_one", torch.tensor([1 + 2**-40], dtype=torch.float64))

        def forward(self, x):
            mixed = (x * self.factor + torch.tensor([2**35, 2**36])) % 1009
            return mixed, ((self.near_one - 1) * 2**40).float()

    model, x = Hash(), torch.tensor([1, 2])
    params, apply = dynaxla.to_jax(model, (x,))
    for got, want in zip(jax.jit(apply)(params, x.numpy()), model(x), strict=True):
        close(got, want, 0)
    params, apply = dynaxla.to_jax(lambda x: x * 2, (x.int(),))
    assert apply(params, np.array([1, 2**40])).tolist() == [2, 2**41]
    assert apply(params, np.float32([1, 0.25])).tolist() == [2, 0.5]


def test_a_bad_index_never_gives_a_plausible_result():
    table, good, bad = torch.arange(4.0), np.int32([3]), np.int32([4])
    example = table, torch.tensor([0])

    _, both = dynaxla.to_jax(lambda x, i: (x[i].sum(), x[i].long()), example)
    for run in (both, jax.jit(both)):
        total, rounded = run({}, table.numpy(), bad)
        assert jnp.isnan(total) and rounded.tolist() == [-(2**31)]
    assert jnp.isnan(jax.grad(lambda x: both({}, x, bad)[0])(table.numpy())).all()
    for function in (lambda x, i: x[i].long(), lambda x, i: x[i] > 2):
        _, apply = dynaxla.to_jax(function, example)
        assert jax.jit(apply)({}, table.numpy(), good).item() == function(table, good).item()
        with pytest.raises(IndexError):
            apply({}, table.numpy(), bad)
    with pytest.raises(Exception, match="IndexError"):
        jax.jit(apply)({}, table.numpy(), bad).item()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.instance = (
            nn.BatchNorm1d(2),
            nn.InstanceNorm1d(2, track_running_stats=True),
        )
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("hidden", torch.zeros((), dtype=torch.bfloat16))

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.sum((0, 2)).detach()
        self.hidden.data.add_(1)
        return (self.batch(x) * self.instance(x)).sin().sum() * self.calls


def test_buffers_are_updated_as_in_eager():
    model, x = Counting(), torch.randn(3, 2, 4)
    eager, (params, apply) = copy.deepcopy(model), dynaxla.to_jax(model, (x,))
    close(apply(params, x.numpy()), eager(x), 1e-4)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    step = jax.jit(jax.value_and_grad(apply))
    for _ in range(2):
        got, grads = step(params, x.numpy())
        close(got, want := eager(x), 1e-4)
        close(grads["batch.bias"], torch.autograd.grad(want, eager.batch.bias)[0], 1e-4)

    def twice(params):
        return jax.lax.scan(
            lambda total, _: (total + apply(params, x.numpy()), None), 0.0, length=2
        )

    close(jax.value_and_grad(twice, has_aux=True)(params)[0][0], eager(x) + eager(x), 1e-4)
    jax.effects_barrier()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_an_update_that_cannot_be_kept_is_refused():
    layer = nn.Linear(2, 2)
    layer.register_buffer("seen", torch.zeros(1, 2))
    for hook, message in [
        (lambda layer, x: layer.weight.data.clamp_(0, 1)[:1] * x[0], "its parameter weight"),
        (lambda layer, x: setattr(layer, "seen", torch.cat([layer.seen, *x])), "its buffer seen"),
    ]:
        with (
            layer.register_forward_pre_hook(hook),
            pytest.raises(dynaxla.DynaxlaError, match=message),
        ):
            dynaxla.to_jax(layer, (torch.ones(1, 2),))


def test_a_result_of_another_class_becomes_a_record():
    _, apply = dynaxla.to_jax(lambda x: collections.OrderedDict(b=x + 1, a=x), (torch.ones(1),))
    got = jax.jit(apply)({}, np.ones(1, np.float32))
    assert (list(got), got.b.item(), got["b"].item(), got[1].item()) == (["b", "a"], 2, 2, 1)
