"""Placement tries each rule once for each signature."""

import torch

from dynaxla.lowering import segment
from tests.helpers import assert_same, on_xla


def test_a_repeated_layer_is_tried_once(monkeypatch):
    tried, try_lowering = [], segment.try_lowering

    def counted(node, *rest):
        tried.append(node.op.name)
        return try_lowering(node, *rest)

    def fn(x):
        for _ in range(5):
            x = x.tanh()
        return x, x.double().tanh(), x[1:].tanh()

    monkeypatch.setattr(segment, "try_lowering", counted)
    x = torch.randn(4, 3)
    assert_same(on_xla(fn)(x), fn(x))
    assert tried.count("aten.tanh.default") == 3
