"""Models that torchao has quantized run unchanged, with no op left to ATen."""

import pytest
import torch
from torch import nn

import dynaxla
from tests.helpers import check, on_xla

quantization = pytest.importorskip("torchao.quantization")


def packed_int4():
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(group_size=32)


SCHEMES = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8_dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "int4_packed": packed_int4,
    "int4_unpacked": lambda: quantization.IntxWeightOnlyConfig(
        weight_dtype=torch.int4, granularity=quantization.PerGroup(32)
    ),
    "float8": quantization.Float8WeightOnlyConfig,
}


def quantized(scheme, dtype):
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU()).to(dtype)
    quantization.quantize_(model, SCHEMES[scheme]())
    assert type(model[0].weight) is not nn.Parameter
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_linear_layer_at_changing_lengths(scheme):
    dtype = torch.float32 if scheme == "int8_dynamic" else torch.bfloat16
    model = quantized(scheme, dtype)
    fast = on_xla(model, buckets=[8])
    for length in (3, 7):
        x = torch.randn(2, length, 128, dtype=dtype)
        torch._dynamo.mark_dynamic(x, 1)
        torch.testing.assert_close(fast(x), model(x))
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().executions) == (1, 2)


@torch.no_grad()
def test_the_unsigned_activations_of_cpus_with_vnni(monkeypatch):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    check(quantized("int8_dynamic", torch.float32), torch.randn(3, 128))


@pytest.mark.parametrize("scheme", ["int8_dynamic", "int4_packed", "float8"])
@torch.no_grad()
def test_a_quantized_model_can_be_exported(scheme, tmp_path):
    model, x = quantized(scheme, torch.bfloat16), torch.randn(3, 128).bfloat16()
    dynaxla.export(model, (x,)).save(tmp_path / "bundle")
    torch.testing.assert_close(dynaxla.load(tmp_path / "bundle")(x), model(x))
    assert dynaxla.stats().executions == 1
