"""What can be checked of the CUDA path, and of other devices, on any machine."""

import importlib.util
import re

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla import devices, targets
from dynaxla.compat import stablehlo, xla
from dynaxla.devices import cuda
from dynaxla.ir.plan import Sizing
from dynaxla.settings import Settings
from tests.devices.plans import plan_on


def layer(x, kernel, weight):
    return F.conv2d(x, kernel, groups=4).flatten(1) @ weight


SHAPES = [(2, 4, 5, 5), (4, 1, 3, 3), (36, 3)]


def cuda_text(fn, *shapes, dtype=torch.float32):
    [segment] = plan_on("cuda:1", fn, *shapes, dtype=dtype).segments
    assert (segment.device, segment.target) == ("cuda:1", "cuda")
    target = targets.named("cuda")
    return target.lower(segment, Sizing(), target.settings(Settings(), target.unguarded())).text


def bundle_text(fn, *shapes, dtype=torch.float32):
    bundle = dynaxla.export(fn, tuple(torch.ones(shape, dtype=dtype) for shape in shapes))
    return stablehlo.from_portable(bundle._programs["program-0.mlirbc"])


def test_a_cuda_graph_is_one_segment_whose_program_is_right():
    cpu, inputs = devices.native("cpu", 1), [torch.randn(shape) for shape in SHAPES]
    executable = xla.compile_module(cpu.handle, cuda_text(layer, *SHAPES), {})
    [result] = executable.execute([cpu.put(x) for x in inputs])
    torch.testing.assert_close(cpu.get(result), layer(*inputs))


@pytest.mark.parametrize("text_of", [cuda_text, bundle_text])
def test_the_cpus_forms_stay_on_the_cpu(text_of):
    text = text_of(lambda x, w: F.conv2d(x, w, padding=1), (2, 32, 8, 8), (32, 32, 3, 3))
    assert "stablehlo.convolution" in text
    assert not re.search("gather|dot_general|optimization_barrier", text)

    def attention(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    text = text_of(attention, (2, 8, 2048, 16))
    assert text.count("dot_general") == 2 and "stablehlo.while" not in text

    text = text_of(lambda a, b: a @ b, (4, 8), (8, 16), dtype=torch.bfloat16)
    assert re.search(
        r"dot_general.*\(tensor<4x8xbf16>, tensor<8x16xbf16>\) -> .?tensor<4x16xf32>", text
    )


@pytest.fixture
def precisions():
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [setting.fp32_precision for setting in settings]
    yield settings
    for setting, precision in zip(settings, before, strict=True):
        setting.fp32_precision = precision


@pytest.mark.parametrize("matmul", ["ieee", "tf32"])
@pytest.mark.parametrize("convolution", ["ieee", "tf32"])
def test_tf32_only_when_torch_allows_it(precisions, matmul, convolution):
    precisions[0].fp32_precision, precisions[1].fp32_precision = matmul, convolution
    lines = cuda_text(layer, *SHAPES).splitlines()
    for op, precision in (("dot_general", matmul), ("convolution", convolution)):
        [line] = [line for line in lines if f'"stablehlo.{op}"' in line]
        assert ("HIGHEST" in line) == (precision == "ieee")
    assert [name for name in targets.named("cuda").flags(Settings()) if "cpu" in name] == []


@pytest.mark.parametrize("device", ["mps:0", "xpu:0"])
def test_other_devices_are_refused_by_name(device):
    with pytest.raises(dynaxla.DynaxlaError, match=f"cpu and cuda, but .* on {device}"):
        plan_on(device, torch.sin, (3,))


def test_a_missing_plugin_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(dynaxla.DynaxlaError, match=r"pip install 'jax\[cuda1\d\]'"):
        cuda.client.__wrapped__()


def test_rocm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(dynaxla.DynaxlaError, match="ROCm"):
        cuda.client.__wrapped__()
