"""Kernels inside executables: when they are used, and that they work wherever those do."""

import concurrent.futures
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dynaxla
from dynaxla.compat import ffi
from dynaxla.kernels import library
from tests.helpers import check, latest_executable, on_xla

pytestmark = pytest.mark.skipif(not library.tiles.runnable(), reason="this CPU has no tile")


def kernels_called():
    text = latest_executable().hlo_modules()[0].to_string()
    return re.findall(r'custom_call_target="(dynaxla_\w+)"', text)


def small_integers(*shape, dtype=torch.float32):
    """Their products are exact in every form."""
    return torch.randint(-2, 3, shape).to(dtype)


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
        [small_integers(outputs, 160) for outputs in (131, 700)],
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
