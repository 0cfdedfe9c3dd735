import pytest
import torch

import dynaxla
from dynaxla.lowering.rules import quantized_matmul
from tests.helpers import assert_same, check, fails_on_oldest_torch, on_xla

aten = torch.ops.aten


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize("rows", [1, 21])
@fails_on_oldest_torch("has no `_int_mm` of uint8")
def test_int8_products(rows):
    def products(a, weight, x, scales):
        return (
            torch._int_mm(a, weight.t()),
            torch._int_mm(a.view(torch.uint8), weight.t().contiguous()),
            torch._weight_int8pack_mm(x, weight, scales),
            torch._weight_int8pack_mm(x.bfloat16(), weight, scales.bfloat16()),
        )

    args = int8(rows, 64), int8(24, 64), torch.randn(rows, 64), torch.rand(24) / 128
    check(products, *args, options={"dynamic": rows > 1, "buckets": [32, 80]})


def int4_operands(outputs, dtype):
    codes = torch.randint(16, (outputs, 64), dtype=torch.int32)
    return codes, (torch.randn(2, outputs, 2) / 16).to(dtype)


def test_int4_products_with_whole_and_partial_blocks():
    def products(x, weights):
        return [aten._weight_int4pack_mm_for_cpu(x.to(s.dtype), w, 32, s) for w, s in weights]

    cases = [(16, torch.float32), (128, torch.bfloat16), (176, torch.float32)]
    weights = [int4_operands(*case) for case in cases]
    weights = [(aten._convert_weight_to_int4pack_for_cpu(codes, 1), s) for codes, s in weights]
    x = torch.randn(3, 64)
    torch._dynamo.mark_dynamic(x, 0)
    check(products, x, weights, options={"buckets": [5]})


@pytest.mark.parametrize(("width", "neighbours"), [(64, False), (32, True)])
def test_int4_packings_of_other_cpus(monkeypatch, width, neighbours):
    monkeypatch.setattr(quantized_matmul, "int4_packing", lambda: (width, neighbours))
    (codes, scales), x = int4_operands(112, torch.float32), torch.randn(3, 64)
    blocks = []
    for block in codes.split(width):
        in_pairs = neighbours or len(block) < width
        low, high = (block[::2], block[1::2]) if in_pairs else block.chunk(2)
        blocks.append((low + 16 * high).t().flatten())
    packed = torch.cat(blocks).to(torch.uint8).view(112, 32)
    scale, offset = scales.repeat_interleave(32, 0).unbind(2)
    fast = on_xla(lambda *args: aten._weight_int4pack_mm_for_cpu(*args), cache=False)
    assert_same(fast(x, packed, 32, scales), x @ ((codes.t() - 8) * scale + offset))
    assert dynaxla.stats().executions == 1


def poisoned(shape, **settings):
    return torch.full(shape, torch.nan, **settings)


def small_integers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).bfloat16()


@pytest.mark.parametrize("dynamic", [False, True])
def test_grouped_products_and_their_gradients(monkeypatch, dynamic):
    monkeypatch.setattr("dynaxla.devices.transfer.allocate_padded", poisoned)

    def products(x, experts, ends):
        routed = torch._grouped_mm(x, experts.mT, ends)
        return (
            routed,
            torch._grouped_mm(experts, x.t(), ends),
            torch._grouped_mm(experts, experts.mT),
        )

    def observe(function, *args):
        x, experts = (operand.clone().requires_grad_() for operand in args[:2])
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        results = function(x, experts, args[2])
        return results, torch.autograd.grad(results[0], (x, experts), results[0].detach().sign())

    fast = on_xla(products, buckets=[40])
    x, experts = small_integers(24, 16), small_integers(4, 8, 16)
    for ends in ([6, 12, 18, 24], [0, 19, 19, 24], [24, 24, 24, 24], [1, -3, 22, 99]):
        args = x, experts, torch.tensor(ends, dtype=torch.int32)
        torch.testing.assert_close(observe(fast, *args), observe(products, *args), rtol=0, atol=0)
    assert dynaxla.stats().executions == 8
