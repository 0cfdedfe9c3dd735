"""What a user of a TPU meets, with CPU devices in its place."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P
from torch.utils.checkpoint import checkpoint

import dynaxla
from dynaxla import targets
from dynaxla.compat import pjrt, xla
from dynaxla.devices import remote

DEVICE = {"device": "cpu"}


def compiled(fn, dynamic=None, **options):
    return torch.compile(fn, backend="dynaxla", dynamic=dynamic, options=DEVICE | options)


def test_profile_works_on_a_device():
    fast = compiled(lambda x: x.sin() + 1)
    fast(torch.ones(4))
    assert "sin" in str(dynaxla.profile(fast, torch.ones(4)))


def test_checkpointed_attention_stays_on_xla():
    def block(q):
        return F.scaled_dot_product_attention(q * 2, q, q, is_causal=True).sin()

    fast = compiled(lambda q: checkpoint(block, q, use_reentrant=False))
    fast(torch.randn(1, 2, 8, 16, requires_grad=True)).sum().backward()
    assert dynaxla.stats().fallback_ops == {}


@pytest.mark.slow
def test_a_checkpointed_llama_runs_on_the_device_or_says_that_it_does_not():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)
    eager, ids = transformers.LlamaForCausalLM(config).train(), torch.randint(64, (2, 8))
    eager.activation_checkpointing_enable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(copy.deepcopy(eager))(input_ids=ids)
    warned = any("checkpointed function runs wholly in eager" in str(w.message) for w in caught)
    assert warned or dynaxla.stats().weight_uploads >= len(list(eager.parameters()))

    dynaxla.reset_stats()
    model = dynaxla.optimize(copy.deepcopy(eager), **DEVICE)
    for each in (model, eager):
        each(input_ids=ids, labels=ids).loss.backward()
    assert dynaxla.stats().weight_uploads >= len(list(eager.parameters()))
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))


def test_a_break_inside_any_checkpoint_is_named():
    def block(x):
        return x.sin() if x.sum() > 0 else x.cos()

    fast = compiled(lambda x: checkpoint(block, x * 2, use_reentrant=False))
    with pytest.warns(dynaxla.DynaxlaWarning, match=r"wholly in eager.*test_tpu_user\.py:\d+"):
        fast(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_short_last_batch_on_a_mesh(dynamic):
    fast = compiled(lambda x: x.sin(), dynamic, mesh={"data": 4}, shard={"x": ("data",)})
    for batch in (8, 6, 1):
        x = torch.randn(batch, 4)
        torch.testing.assert_close(fast(x), x.sin())


def test_preview_for_tpu_takes_a_pallas_kernel():
    def kernel(x, out):
        out[...] = x[...] + 1

    def add_one(x):
        return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    def anywhere(x):
        return jax.lax.platform_dependent(x, tpu=add_one, default=lambda x: x + 1)

    by_jax = jax.jit(anywhere).trace(jnp.ones((8, 128))).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in by_jax.as_text()
    op = dynaxla.from_jax(anywhere)
    report = dynaxla.preview("tpu", lambda x: op(x.sin()), torch.ones(8, 128))
    assert "tpu_custom_call" in report.stablehlo


def test_from_jax_takes_shard_map_on_a_mesh():
    split = jax.shard_map(
        jnp.sin,
        mesh=AbstractMesh((4,), ("data",), (AxisType.Auto,)),
        in_specs=P("data"),
        out_specs=P("data"),
    )
    op = dynaxla.from_jax(lambda x: split(x))
    fast = compiled(lambda x: op(x), mesh={"data": 4}, shard={"x": ("data",)})
    x = torch.randn(8, 4)
    torch.testing.assert_close(fast(x), x.sin())


def test_to_jax_has_a_gradient_under_shard_map():
    cpus = xla.make_cpu_client(1, 4, asynchronous=False).local_devices()
    params, apply = dynaxla.to_jax(torch.nn.Linear(4, 2), (torch.ones(8, 4),))
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    loss = jax.shard_map(
        lambda p, x: jax.lax.psum(apply(p, x).sum(), "data"),
        mesh=Mesh(np.array(cpus), ("data",)),
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    got = jax.jit(jax.value_and_grad(loss))(jax.device_get(params), x)
    want = jax.value_and_grad(lambda p: apply(p, x).sum())(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, want)


def test_weights_stay_resident_in_a_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fast, x = compiled(torch.nn.Linear(64, 64).requires_grad_(False)), torch.ones(1, 64)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fast(x)
        dynaxla.reset_stats()
        fast(x)
    finally:
        dist.destroy_process_group()
    assert dynaxla.stats().uploaded_bytes == x.nbytes


def test_preview_of_a_backward_pass_keeps_the_mesh():
    fast = compiled(torch.nn.Linear(8, 8), mesh={"model": 2}, shard={"weight": ("model",)})
    x = torch.ones(2, 8)
    assert "sdy.mesh" in dynaxla.preview("tpu", fast, x).stablehlo
    report = dynaxla.preview("tpu", lambda x: fast(x).sum().backward(), x)
    assert len(report.segments) == 2 and "sdy.mesh" in report.stablehlo
    assert dynaxla.stats().executions == 0
    fast(x)
    assert dynaxla.stats().executions == 1


def test_a_remedy_does_not_ask_for_what_is_already_set():
    class Counting(torch.nn.Module):
        step = 0

        def forward(self, x):
            return x * self.step

    model = Counting()
    fast = compiled(model, dynamic=True)
    for model.step in (2, 3, 4):
        report = dynaxla.explain(fast, torch.ones(4))
    assert dynaxla.stats().graphs == 1 or "dynamic=True" not in report.graphs[-1].remedy


def test_jax_takes_over_a_plugins_client(monkeypatch):
    from jax._src import xla_bridge

    made = []

    def factory():
        made.append(xla.make_cpu_client(1, 1, asynchronous=True))
        return made[-1]

    plugin = xla_bridge.BackendRegistration(factory, priority=0)
    monkeypatch.setitem(xla_bridge._backend_factories, "abacus", plugin)
    assert [pjrt.client_of("abacus"), xla_bridge._init_backend("abacus")] == made * 2


def test_many_arguments_reach_a_tpu_as_one_tuple():
    tpu = targets.named("pjrt tpu")
    assert not tpu.flags_for_arguments(2000) and tpu.flags_for_arguments(2001) == {xla.AS_TUPLE: 1}
    seen = []
    xla.load_on(
        remote.local_mesh("cpu", 0, ()),
        tpu.flags_for_arguments(2001),
        lambda *arguments, **keywords: seen.extend([*arguments, *keywords.values()]),
        "",
    )
    assert any(getattr(each, "parameter_is_tupled_arguments", False) for each in seen)
