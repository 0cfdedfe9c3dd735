"""What can be checked of the CUDA path, and of other devices, on any machine."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import dynaxla
from dynaxla.compat import xla
from dynaxla.frontend.importer import import_graph
from dynaxla.ir.plan import Sizing
from dynaxla.lowering.segment import lower
from dynaxla.options import Options
from dynaxla.passes import pipeline
from dynaxla.runtime import client, cuda, transfer
from dynaxla.runtime.flags import compile_flags


def plan_on(device, fn, *shapes):
    """Trace on the CPU, and relabel: even fake CUDA tensors want a driver for some ops."""
    with FakeTensorMode():
        module = make_fx(fn)(*(torch.empty(shape) for shape in shapes))
    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            value.fake_device = torch.device(device)
    return pipeline.run(import_graph(module, "test"), Options())


def layer(x, kernel, weight):
    return F.conv2d(x, kernel, groups=4).flatten(1) @ weight


SHAPES = [(2, 4, 5, 5), (4, 1, 3, 3), (36, 3)]


def test_a_cuda_graph_is_one_segment_whose_program_is_right():
    [segment] = plan_on("cuda:1", layer, *SHAPES).segments
    assert segment.device == "cuda:1"
    text = lower(segment, Sizing()).text
    assert "stablehlo.convolution" in text, "the CPU's rewrite of depthwise convolution stays there"

    device, inputs = client.device_for("cpu", 1), [torch.randn(shape) for shape in SHAPES]
    for allowed in (False, True):
        executable = xla.compile_module(device, text, {xla.ALLOW_TF32: allowed})
        assert ("highest" in executable.hlo_modules()[0].to_string()) != allowed
        [result] = executable.execute([transfer.to_buffer(x, device) for x in inputs])
        torch.testing.assert_close(transfer.to_tensor(result), layer(*inputs))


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
    flags = compile_flags("cuda:0")
    assert flags[xla.ALLOW_TF32] == (matmul == convolution == "tf32")
    assert [name for name in flags if "cpu" in name] == []
    assert xla.ALLOW_TF32 not in compile_flags("cpu")


@pytest.mark.parametrize("device", ["mps:0", "xpu:0"])
def test_other_devices_are_refused_by_name(device):
    with pytest.raises(dynaxla.DynaxlaError, match=f"cpu and cuda, but .* on {device}"):
        plan_on(device, torch.sin, (3,))


def test_a_missing_plugin_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(dynaxla.DynaxlaError, match=r"pip install 'jax\[cuda1\d\]'"):
        cuda.device_for.__wrapped__(0)


def test_rocm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(dynaxla.DynaxlaError, match="ROCm"):
        cuda.device_for.__wrapped__(0)
