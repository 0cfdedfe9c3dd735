"""torch modules inside JAX, against eager's values and gradients."""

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


def test_dropout_takes_a_key_and_statistics_are_not_updated():
    model, x = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.25)), torch.randn(64, 8)
    with pytest.warns(dynaxla.DynaxlaWarning, match="keeps no such update"):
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
