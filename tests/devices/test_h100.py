"""What XLA makes of our programs for an H100. These need the plugin: run `make check-cuda`."""

import re

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla import targets
from dynaxla.compat import cuda_plugin
from dynaxla.settings import Settings
from dynaxla.targets.cuda import h100
from tests.devices.models import BLOCKS, TENSOR_PARALLEL, Transformer, tokens
from tests.helpers import on_xla

pytestmark = pytest.mark.skipif(not cuda_plugin.installed(), reason="needs JAX's CUDA plugin")


@pytest.fixture
def compiled(tmp_path):
    """The optimized HLO and the PTX of a function."""

    def compile_(fn, *args, mesh=(), deterministic=False):
        flags = targets.named("cuda").flags(Settings(deterministic=deterministic))
        text, dump = dynaxla.preview("cuda", fn, *args).stablehlo, tmp_path / "dump"
        [module] = h100.compile_module(text, flags | {"xla_dump_to": str(dump)}, mesh).hlo_modules()
        return module.to_string(), "".join(file.read_text() for file in dump.glob("*.ptx"))

    return compile_


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_half_precision_products_use_tensor_cores(compiled, dtype, name):
    _, ptx = compiled(F.linear, *torch.ones(2, 512, 512, dtype=dtype), torch.ones(512, dtype=dtype))
    assert re.search(rf"mma\S*\.f32\.{name}\.{name}", ptx)


def test_float32_products_are_whole_by_default(compiled):
    hlo, ptx = compiled(torch.mm, *torch.ones(2, 512, 512))
    assert ".tf32" not in ptx and "highest" in hlo.lower()


def test_cudnn_gets_convolutions_and_their_gradients_in_half_precision(compiled):
    def fn(x, kernel):
        y = F.conv2d(x, kernel, padding=1)
        return y, *torch.func.vjp(lambda *a: F.conv2d(*a, padding=1), x, kernel)[1](y)

    hlo, _ = compiled(fn, torch.ones(2, 32, 8, 8).bfloat16(), torch.ones(32, 32, 3, 3).bfloat16())
    assert re.findall(r"= \((\w+)\[.*__cudnn\$conv", hlo) == ["bf16"] * 3


def test_fused_attention_with_padded_keys_and_grouped_heads():
    def step(q, k):
        F.scaled_dot_product_attention(q, k, k, enable_gqa=True).sum().backward()

    q, k = (torch.ones(2, heads, 21, 64).bfloat16().requires_grad_() for heads in (4, 2))
    for x in (q, k):
        torch._dynamo.mark_dynamic(x, 2)
    report = dynaxla.preview("cuda", on_xla(step, fullgraph=False, buckets=[32]), q, k)
    assert report.stablehlo.count("PADDING") == len(report.memory) == 2


def test_division_is_exact_and_the_fence_stays(compiled):
    hlo, ptx = compiled(lambda a, b: ((a + 1e8) - 1e8, a / b), *torch.ones(2, 64))
    assert "div.rn.f32" in ptx and "div.full" not in ptx and "reduce-precision" in hlo


def test_a_deterministic_scatter_has_no_atomics(compiled):
    args = torch.ones(8, 4), 0, torch.zeros(64, dtype=torch.int64), torch.ones(64, 4)
    _, ptx = compiled(torch.index_add, *args, deterministic=True)
    assert ptx and not re.search(r"\b(atom|red)\.", ptx)


@torch.no_grad()
def test_a_mesh_of_gpus(compiled):
    fast = on_xla(Transformer(), mesh={"model": 4}, shard=TENSOR_PARALLEL)
    hlo, _ = compiled(fast, tokens(2, 8), mesh=(("model", 4),))
    assert len(re.findall(r" all-reduce(?:-start)?\(", hlo)) == 2 * BLOCKS
