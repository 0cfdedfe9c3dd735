"""Kernels inside executables: when they are used, and that they work wherever those do."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dynaxla
from dynaxla.bundles import native
from dynaxla.compat import ffi
from dynaxla.kernels import float_mode, library
from tests.helpers import (
    check,
    on_xla,
    slow_except,
    temporary_bytes,
    value_and_grads,
)
from tests.kernels.machine import kernels_called, small_integers

pytestmark = pytest.mark.skipif(not library.tiles.runnable(), reason="this CPU has no tile")


def test_the_installed_jaxlib_has_an_interface_that_we_know():
    assert ffi.version(), "compare its c_api.h with compat/ffi.py, and add its version there"


def test_each_format_is_read_by_a_kernel_and_equal_layers_share_one():
    def layers(x, plain, narrow, quantized, nibbles, scales):
        return (
            [F.linear(x, weight) for weight in plain],
            [F.linear(x.to(weight.dtype), weight) for weight in narrow],
            F.linear(x, quantized.float()),
            x[:, :150] @ quantized.float(),
            torch._int_mm(x.to(torch.int8), quantized.T),
            torch.ops.aten._weight_int4pack_mm_for_cpu(x, nibbles, 32, scales),
        )

    nibbles = torch.randint(16, (144, 160), dtype=torch.int32)
    check(
        layers,
        small_integers(3, 160),
        [small_integers(outputs, 160) for outputs in (131, 701)],
        [small_integers(131, 160, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)],
        small_integers(150, 160, dtype=torch.int8),
        torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1),
        small_integers(5, 144, 2),
        rtol=0,
        atol=0,
    )
    assert (len(kernels_called()), len(set(kernels_called()))) == (8, 7)


@pytest.mark.parametrize("reason", ["option", "device", "unknown interface", "no tile"])
def test_plain_stablehlo_remains(reason, monkeypatch):
    if reason == "unknown interface":
        float_mode.register()  # Its answer is kept, for later tests too.
        monkeypatch.setattr(ffi, "version", lambda: None)
    if reason == "no tile":
        monkeypatch.setattr(library.tiles, "host_features", frozenset)
    options = {"option": {"kernels": "xla"}, "device": {"device": "cpu"}}.get(reason, {})
    x, weight = small_integers(3, 160), small_integers(131, 160)
    report = dynaxla.explain(on_xla(F.linear, **options), x, weight)
    assert torch.equal(report.result, F.linear(x, weight))
    assert dynaxla.stats().executions and "custom_call" not in report.stablehlo


def test_the_option_is_part_of_the_key():
    x, weight = small_integers(3, 160), small_integers(131, 160)
    for kernels in ("xla", "auto", "xla", "auto"):
        torch._dynamo.reset()
        check(F.linear, x, weight, options={"kernels": kernels, "cache": True})
        assert bool(kernels_called()) == (kernels == "auto")
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (2, 2)


def test_padded_rows_and_padded_sums():
    def layer(x, weight):
        # The padding of `x` is zero, and so that of `y` is NaN.
        y = x / x
        return F.linear(y * x, weight), F.linear(y[0] * x[0], weight), weight[:, : x.shape[1]] @ y

    fast, weight = on_xla(layer, buckets=[64]), small_integers(131, 160)
    for rows in (9, 33):
        x = small_integers(2, rows, 160) * 2 + 1
        torch._dynamo.mark_dynamic(x, 1)
        assert_close(fast(x, weight), layer(x, weight), rtol=0, atol=0)
    assert len(kernels_called()) >= 2 and dynaxla.stats().xla_compiles == 1


def test_threads_get_the_same_bits_on_every_call():
    def layers(x, weight):
        return [F.linear(x * scale, weight) for scale in (1.0, 1e-39, 3.0)]

    before, x, weight = torch.get_num_threads(), torch.randn(5, 300), torch.randn(2001, 300)
    torch.set_num_threads(2)
    try:
        fast = on_xla(layers, compile="background")
        fast(x, weight)
        assert dynaxla.wait()
        first = fast(x, weight)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            for again in pool.map(lambda _: fast(x, weight), range(60)):
                assert all(map(torch.equal, again, first))
    finally:
        torch.set_num_threads(before)
    assert_close(first, layers(x, weight), rtol=1e-4, atol=1e-4)
    assert len(kernels_called()) == 3 and dynaxla.stats().executions > 60


def test_the_profile_charges_a_kernel_to_its_op():
    fast = on_xla(lambda x, weight: F.linear(x.cos(), weight).sin())
    x, weight = torch.randn(64, 1024), torch.randn(2048, 1024)
    fast(x, weight)
    assert kernels_called()
    found = dynaxla.profile(lambda: fast(x, weight))
    assert (found.ops[0].op, found.ops[0].in_aten) == ("aten.mm.default", False)


def test_a_tiny_llama_decodes_as_in_eager():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=128,
        intermediate_size=136,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    tokens, logits = torch.randint(200, (1, 8)), []
    for forward in (model, on_xla(model)):
        cache = transformers.StaticCache(config, 40)
        model(tokens[:, :5], past_key_values=cache)
        logits.append(
            [forward(t.clone(), past_key_values=cache).logits for t in tokens[:, 5:].T[:, None]]
        )
    assert_close(logits[1], logits[0])
    assert len(kernels_called()) >= 6


def attend(query, key, value, mask=None):
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, enable_gqa=True
    )


@pytest.mark.parametrize("has_mask", slow_except([False, True], True))
def test_attention_and_its_gradient_at_true_lengths_inside_a_bucket(has_mask):
    def layer(query, key, value, *mask):
        # The padding is zero, which this turns into NaN. Each operand has a layout of its own.
        query, key, value = (
            (x * x / x).unflatten(2, (n, 32)) for x, n in [(query, 4), (key, 2), (value, 2)]
        )
        return attend(
            query.transpose(1, 2),
            key.transpose(1, 2).contiguous(),
            value.permute(1, 2, 0, 3),
            *mask,
        )

    def inputs(batch, queries, keys):
        shapes = (batch, queries, 128), (batch, keys, 64), (keys, batch, 64)
        mask = [torch.rand(batch, 1, queries, keys) < 0.7] * has_mask
        return [*map(torch.randn, shapes), *mask]

    fast = on_xla(layer, buckets=[5, 70], dynamic=True)
    for lengths in ((3, 33, 57), (5, 70, 7)):
        arguments = inputs(*lengths)
        assert_close(value_and_grads(fast, *arguments), value_and_grads(layer, *arguments))
    assert [name for name in kernels_called() if "attention_backward" in name]


@pytest.mark.parametrize("dtype", slow_except([torch.float32, torch.bfloat16], torch.bfloat16))
def test_a_step_reads_only_the_filled_part_of_a_static_cache(dtype):
    def step(query, row, keys, values, position):
        keys.index_copy_(2, position, row)
        values[:, :, position] = row * 2
        return attend(query, keys, values, torch.arange(keys.shape[2])[None] <= position)

    query, row = torch.randn(2, 4, 1, 32, dtype=dtype), torch.randn(2, 2, 1, 32, dtype=dtype)
    cache, position = torch.randn(2, 2, 2, 1000, 32, dtype=dtype), torch.tensor([70])
    want = step(query, row, *cache.clone(), position)
    cache[:, :, :, 128:] = torch.nan
    got = on_xla(step)(query, row, cache[0].clone(), cache[1].clone(), position)
    assert_close(got, want, **({"rtol": 0.02, "atol": 0.01} if dtype is torch.bfloat16 else {}))
    assert temporary_bytes() < cache[0].nbytes / 10


def test_long_attention_with_narrow_heads_stays_in_the_executable():
    x, fast = torch.randn(1, 13, 1024, 20), torch.compile(attend, backend="dynaxla")
    got, want = (value_and_grads(f, x, x[:, :1], x[:, 1:2]) for f in (fast, attend))
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert kernels_called() and not dynaxla.stats().delegated_ops


def test_an_expanded_mask_stays_small():
    def layer(x, mask):
        return attend(x, x, x, mask.expand(2, 8, 200, 200))

    x, mask = torch.randn(2, 8, 200, 16), torch.randn(2, 1, 1, 200)
    check(layer, x, mask)
    assert kernels_called() and temporary_bytes() < 2 * x.nbytes


@pytest.mark.slow
def test_the_autotuner_times_a_kernel_whose_rows_are_padded():
    x, weight = small_integers(9, 256), small_integers(300, 256)
    torch._dynamo.mark_dynamic(x, 0)
    check(F.linear, x, weight, options={"max_autotune": True, "buckets": [16]}, rtol=0, atol=0)


@pytest.mark.slow
def test_bundles_and_jax_get_plain_stablehlo(monkeypatch):
    def layer(x, weight):
        return attend(*[F.linear(x, weight).view(1, 2, 3, 64)] * 3)

    monkeypatch.setattr(library, "target_of", None)
    # The bundle's programs, and not its graph.
    monkeypatch.setattr(native, "link", lambda *_: None)
    x, weight = torch.randn(3, 128) / 10, torch.randn(128, 128)
    assert_close(dynaxla.export(layer, (x, weight))(x, weight), layer(x, weight))
    params, apply = dynaxla.to_jax(layer, (x, weight))
    assert_close(torch.from_dlpack(apply(params, x.numpy(), weight.numpy())), layer(x, weight))
