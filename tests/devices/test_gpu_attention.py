"""CUDA's attention ops, which can be traced from CPU tensors, against the CPU's attention."""

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from dynaxla.frontend.importer import import_graph
from dynaxla.ir.plan import Place
from dynaxla.options import Options
from dynaxla.passes import pipeline
from tests.helpers import on_xla, value_and_grads

aten = torch.ops.aten
SCALE = 0.3


def gpu_ops(q, k, v, mask):
    torch._check(q.shape[2] == k.shape[2])
    return [
        aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=SCALE)[0],
        aten._scaled_dot_product_efficient_attention(q, k, v, mask.detach(), True)[0],
        aten._scaled_dot_product_cudnn_attention(q, k, v, mask.detach(), True, scale=SCALE)[0],
    ]


def reference(q, k, v, mask):
    return [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=SCALE),
        F.scaled_dot_product_attention(q, k, v, mask.detach()),
        F.scaled_dot_product_attention(q, k, v, mask.detach(), scale=SCALE),
    ]


def operands(length):
    return *torch.randn(3, 2, 3, length, 8), torch.randn(2, 3, length, length)


def test_values_and_gradients_at_fixed_and_padded_sizes():
    fast = on_xla(gpu_ops, device="cpu", buckets=[48])
    for length in (5, 35):
        args = operands(length)
        torch.testing.assert_close(value_and_grads(fast, *args), value_and_grads(reference, *args))
    assert dynaxla.stats().executions == 4


def test_logsumexp_is_as_atens_backward_kernels_read_it():
    def fn(q, k, v):
        return [
            aten._scaled_dot_product_flash_attention(q, k, v)[1],
            aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[1],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[1],
            aten._scaled_dot_product_efficient_attention(q, k, v, None, False)[1],
        ]

    q, k, v, _ = operands(5)
    want = (q @ k.mT * 8**-0.5).logsumexp(-1)
    forms = [want, F.pad(want, (0, 27), value=torch.inf), want[..., None], want[..., :0]]
    torch.testing.assert_close(on_xla(fn)(q, k, v), forms)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_dropout_stays_in_aten_and_counts_as_random(dropout):
    def fn(q):
        return aten._scaled_dot_product_flash_attention(q, q, q, dropout)[0]

    module = torch.fx.experimental.proxy_tensor.make_fx(fn, tracing_mode="fake")(operands(5)[0])
    [node] = pipeline.run(import_graph(module, "test"), Options()).graph.nodes
    assert (node.place, node.uses_rng) == (Place.FALLBACK if dropout else Place.XLA, dropout > 0)
