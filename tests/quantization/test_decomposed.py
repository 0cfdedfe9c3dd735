"""The quantized_decomposed ops must give eager's very bits: an error is a whole step."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed

import dynaxla
from tests.helpers import check, on_xla, slow_except

ops = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8


def round_trips(x, scales, zeros):
    scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
    results = [scale, zero, *ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8)]
    limits = zero * 0 - 100, zero * 0 + 100, torch.int8
    for quantize, dequantize, settings in [
        (ops.quantize_per_tensor.default, ops.dequantize_per_tensor.default, (0.03, 5, *INT8)),
        (ops.quantize_per_tensor.tensor, ops.dequantize_per_tensor.tensor, (scale, zero, *INT8)),
        (
            ops.quantize_per_tensor.tensor2,
            ops.dequantize_per_tensor.tensor2,
            (scale, zero, *limits),
        ),
        (ops.quantize_per_channel, ops.dequantize_per_channel, (scales[0], zeros[0], -1, *INT8)),
    ]:
        results += [q := quantize(x, *settings), dequantize(q, *settings, out_dtype=x.dtype)]
    results.append(ops.dequantize_per_channel(q, scales[:, 0].double(), None, 0, *INT8))
    by_token = *ops.choose_qparams_per_token_asymmetric(x, torch.int8), *INT8
    results += [*by_token[:2], q := ops.quantize_per_token(x, *by_token)]
    results.append(ops.dequantize_per_token(q, *by_token, x.dtype))
    by_group = scales[:, :4], zeros[:, :4], -8, 7, torch.int8, 16
    results.append(q := ops.quantize_per_channel_group(x, *by_group))
    results.append(ops.dequantize_per_channel_group(q, *by_group, x.dtype))
    float8 = 0.01, 0, -448, 448, torch.float8_e4m3fn
    results.append(ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *float8), *float8))
    results += ops.choose_qparams_per_token(x, torch.int8)
    results.append(ops.fake_quant_per_channel(x.float(), scales[0], zeros[0], 1, -128, 127))
    return *results, ops.convert_element_type.no_fuse(x, torch.float16)


@pytest.mark.parametrize("dtype", slow_except([torch.float32, torch.bfloat16], torch.float32))
def test_round_trips_are_exact(dtype):
    x, scales = torch.randn(300, 64).to(dtype), torch.rand(300, 64) / 10 + 0.01
    zeros = torch.randint(-4, 4, (300, 64))
    if dtype is torch.float32:
        for tensor in (x, scales, zeros):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    check(round_trips, x, scales, zeros, options={"buckets": [320]}, rtol=0, atol=0)


def test_bad_parameters_raise_as_in_eager():
    fast = on_xla(lambda *args: ops.quantize_per_tensor.tensor2(*args, torch.int8))
    x, one = torch.randn(4), torch.tensor(1)
    fast(x, one / 10, one, -one, one)
    with pytest.raises(ZeroDivisionError):
        fast(x, one * 0.0, one, -one, one)
    with pytest.raises(AssertionError, match="quant_max out of bound"):
        fast(x, one / 10, one, -one, one * 200)
    assert dynaxla.stats().executions == 3
