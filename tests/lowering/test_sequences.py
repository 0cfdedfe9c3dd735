"""Recurrent layers and flex_attention."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import dynaxla
from tests.helpers import assert_same, on_xla, slow_except, value_and_grads

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 5, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(4, 5, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(4, 5, num_layers=2),
}


@pytest.fixture(autouse=True)
def _dynamo_traces_rnns():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.mark.parametrize("name", slow_except(LAYERS, "lstm"))
def test_recurrent_layers_train(name):
    layer, x = LAYERS[name](), torch.randn(3, 2, 4)
    reference = copy.deepcopy(layer)
    for module, function in ((layer, on_xla(layer)), (reference, reference)):
        module.results = output, state = function(x)
        (output.square().sum() + state[-1].sin().sum()).backward()
    assert_same(layer.results, reference.results)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, reference)))


@pytest.mark.slow
def test_a_sequence_is_a_loop_with_dropout_between_layers():
    layer, x = nn.RNN(4, 5, num_layers=2, dropout=1.0, nonlinearity="relu"), torch.randn(9, 2, 4)
    state = torch.randn(2, 2, 5)
    assert_same(*(value_and_grads(f, x, state) for f in (on_xla(layer), layer)))
    with torch.no_grad():
        text = str(dynaxla.explain(layer, x).stablehlo)
    assert (text.count("stablehlo.while"), text.count("stablehlo.dot_general") <= 4) == (2, True)


def test_flex_attention():
    table = torch.randn(4, 9)
    # The first query sees no key.
    mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 9, 9, device="cpu")

    def attend(q, kv):
        def biased(score, b, h, i, j):
            return score.tanh() + table[h][(i - j).abs()]

        return flex_attention(q, kv, kv, biased, mask, enable_gqa=True)

    q, kv = torch.randn(2, 9, 4, 16).transpose(1, 2), torch.randn(2, 2, 9, 16)
    assert_same(on_xla(attend)(q, kv), attend(q, kv))
