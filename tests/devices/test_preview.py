"""`dynaxla.preview`, on a machine with no accelerator."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynaxla
from dynaxla.compat import cuda_plugin
from tests.devices.models import TENSOR_PARALLEL, Transformer, tokens
from tests.helpers import assert_same, on_xla


def half(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


@torch.library.custom_op("preview_test::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


def test_each_target_gets_its_own_program_and_the_function_is_left_alone():
    def fn(x, kernel):
        return halved(F.conv2d(x, kernel, padding=1))

    args = half(2, 32, 8, 8), half(32, 32, 3, 3)
    texts = {}
    for target in ("cpu", "cuda", "tpu"):
        report = dynaxla.preview(target, fn, *args)
        assert_same(report.result, fn(*args))
        assert ["halved" in fallback.op for fallback in report.fallbacks] == [True]
        assert f"preview for {target}" in str(report) and "1 fallback" in str(report)
        texts[target] = report.stablehlo
    assert re.search(r"stablehlo.convolution.*xbf16>\) -> \(tensor<[\dx]*bf16>", texts["cuda"])
    assert re.search(r"stablehlo.convolution.*xbf16>\) -> \(tensor<[\dx]*f32>", texts["tpu"])
    assert dynaxla.stats().executions == dynaxla.stats().xla_compiles == 0
    assert dynaxla.explain(fn, *args).stablehlo == texts["cpu"]
    assert dynaxla.stats().executions == 1


def test_what_a_device_lacks_falls_back_with_a_reason():
    def fn(x, wide, image):
        return x * 2, wide.sin(), F.conv1d(image, image)

    args = torch.ones(3), torch.ones(3, dtype=torch.float64), torch.ones(1, 1, 3, dtype=torch.int64)
    reasons = {
        target: [found.reason for found in dynaxla.preview(target, on_xla(fn), *args).fallbacks]
        for target in ("cpu", "cuda", "tpu")
    }
    assert reasons == {
        "cpu": [],
        "cuda": ["cuDNN does not convolve integers"],
        "tpu": ["tpu has no torch.float64"],
    }


def test_cudnn_has_half_precision_attention_forward_and_backward():
    def step(q):
        F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()

    text = dynaxla.preview("cuda", step, half(2, 4, 16, 8).requires_grad_()).stablehlo
    assert re.findall(r"__cudnn\$(\w+)", text) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    text = dynaxla.preview("cuda", step, torch.randn(2, 4, 16, 8, requires_grad=True)).stablehlo
    assert "__cudnn" not in text and text.count("dot_general") == 7


@torch.no_grad()
def test_a_compiled_model_keeps_its_options():
    model, options = Transformer(blocks=1), {"mesh": {"model": 4}, "shard": TENSOR_PARALLEL}
    text = dynaxla.preview("tpu", on_xla(model, **options), tokens(2, 5)).stablehlo
    assert text.count('{"model"}') == 6 and "f64" not in text
    layer = nn.Linear(4, 4)
    layer.compile(backend="dynaxla", dynamic=True, options={"buckets": [16]})
    assert "16x4xf32" in dynaxla.preview("cuda", layer, torch.ones(5, 4)).stablehlo


def test_each_preview_is_for_its_own_sizes():
    def fn(x):
        return x.sin()

    for length in (3, 5):
        report = dynaxla.preview("tpu", fn, torch.ones(length))
        assert f"tensor<{length}xf32>" in report.stablehlo and "never ran" not in str(report)


def test_memory_figures_or_how_to_get_them():
    report = dynaxla.preview("cuda", torch.mm, half(64, 32), half(32, 64))
    if cuda_plugin.installed():
        [memory] = report.memory.values()
        assert (memory.arguments, memory.results) == (8192, 8192)
        assert "fits in the 81,008 MiB of an H100" in str(report)
    else:
        assert not report.memory and "pip install 'jax[cuda13]'" in str(report)


@pytest.mark.parametrize("target", ["abacus", torch.sin, ""])
def test_an_unknown_target_is_named(target):
    with pytest.raises(dynaxla.OptionError, match="'tpu'"):
        dynaxla.preview(target, torch.sin, torch.ones(2))
