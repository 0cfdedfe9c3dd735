"""Each remedy that a report prints, applied."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F

import dynaxla
from tests.helpers import on_xla


def marked(mark, x):
    mark(x, 0)
    return x


ones, dynamo = torch.ones, torch._dynamo
# The two calls, words of the remedy, and how it changes a call's arguments.
REMEDIES = [
    ((ones(2),), (ones(5),), "mark_dynamic(x, 0)", lambda x: (marked(dynamo.mark_dynamic, x),)),
    (
        (ones(2),),
        (ones(1),),
        "mark_unbacked(x, 0)",
        lambda x: (marked(dynamo.decorators.mark_unbacked, x),),
    ),
    ((ones(2),), (ones(2).double(),), "convert it to float32", lambda x: (x.float(),)),
    ((ones(2, 3),), (ones(3, 2).T,), "x.contiguous()", lambda x: (x.contiguous(),)),
    ((ones(2),), (ones(2, 1),), "reshape it", lambda x: (x.reshape(2),)),
    ((ones(2),), (ones(2).requires_grad_(),), "never, require", lambda x: (x.detach(),)),
    ((ones(2), 2), (ones(2), 3), "pass n as a tensor", lambda x, n: (x, torch.tensor(n))),
    ((ones(2), 2.0), (ones(2), 3.0), "torch.tensor(n)", lambda x, n: (x, torch.tensor(n))),
]


@pytest.mark.parametrize(("first", "second", "words", "apply"), REMEDIES)
def test_a_remedy_for_a_guard_leaves_one_graph(first, second, words, apply):
    def graphs(*calls, **how):
        dynamo.reset()
        dynaxla.reset_stats()
        fast = on_xla(lambda x, n=1: x * n, **how)
        reports = [dynaxla.explain(fast, *call) for call in calls]
        assert dynaxla.stats().executions == 2
        return dynaxla.stats().graphs, reports[-1].graphs[0].remedy

    count, remedy = graphs(first, second)
    assert count == 2 and words in remedy
    if "dynamic=True" in remedy:
        assert graphs(first, second, dynamic=True)[0] == 1
    assert graphs(apply(*first), apply(*second))[0] == 1


def down_to_one(applied):
    fast = on_xla(lambda x: x + 1, dynamic=True)
    for n in (3, 1):
        fast(marked(dynamo.decorators.mark_unbacked, ones(n)) if applied else ones(n))


def inference_tensors(applied):
    fast = on_xla(lambda x: x + 1)
    for is_inference in (False, not applied):
        with torch.inference_mode(is_inference):
            x = ones(2)
        fast(x)


def grad_mode(applied):
    fast = on_xla(lambda x: x + 1)
    for context in (torch.no_grad, torch.no_grad if applied else contextlib.nullcontext):
        with context():
            fast(ones(2))


def other_options(applied):
    for shapes in ("exact", "exact" if applied else "bucket"):
        on_xla(lambda x: x + 1, shapes=shapes)(ones(2))


def list_length(applied):
    fast = on_xla(lambda xs: xs[0] + xs[-1], dynamic=True)
    for count in (3, 4):
        fast(torch.stack([ones(2)] * count) if applied else [ones(2) for _ in range(count)])


def branch_on_size(applied):
    fast = on_xla(lambda x: x + 1 if x.shape[0] > 4 else x - 1, dynamic=True)
    for n in (3, 6):
        fast(F.pad(ones(n), (0, 8 - n)) if applied else ones(n))


def string_argument(applied):
    def activate(x, kind):
        return x.sin() if kind.startswith("s") else x.cos()

    fast = on_xla(activate)
    for kind in ("sin", "sin" if applied else "sine"):
        fast(ones(2), kind)


def other_class(applied):
    class Settings:
        scale = 2

    class Other:
        scale = 2

    fast = on_xla(lambda x, settings: x * settings.scale)
    for kind in (Settings, Settings if applied else Other):
        fast(ones(2), kind())


def missing_attribute(applied):
    fast = on_xla(lambda x, flags: x + 1 if hasattr(flags, "up") else x - 1)
    fast(ones(2), types.SimpleNamespace(up=True))
    fast(ones(2), types.SimpleNamespace(up=True) if applied else types.SimpleNamespace())


class Layer(torch.nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, x, cache):
        return x + cache[self.layer_idx]


def numbered_layers(applied):
    layers = [Layer(i) if applied else on_xla(Layer(i)) for i in range(2)]

    def model(x, cache):
        for layer in layers:
            x = layer(x, cache)
        return x

    (on_xla(model) if applied else model)(ones(2), [ones(2), ones(2)])


def explained(scenario, applied):
    dynamo.reset()
    dynaxla.reset_stats()
    report = dynaxla.explain(torch.compiler.disable(lambda: scenario(applied)))
    assert dynaxla.stats().executions
    return report.graphs


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (down_to_one, "mark_unbacked(x, 0)"),
        (inference_tensors, "make x the same way each time"),
        (grad_mode, "keep grad_mode the same"),
        (other_options, "pass the same options"),
        (list_length, "stack its items into a tensor"),
        (branch_on_size, "or pad the input"),
        (string_argument, "keep kind the same"),
        (other_class, "the same kind of object as settings"),
        (missing_attribute, "keep what this guard reads the same"),
        (numbered_layers, "compile the whole model"),
    ],
)
def test_a_remedy_for_a_program_leaves_one_graph(scenario, words):
    _, second = explained(scenario, False)
    assert words in second.remedy
    assert len(explained(scenario, True)) == 1


def test_switching_between_train_and_eval_needs_no_third_graph():
    def switch(_):
        layer = torch.nn.Dropout()
        fast = on_xla(lambda x: layer(x) + 1)
        for mode in (True, False) * 3:
            layer.train(mode)
            fast(ones(2))

    _, second = explained(switch, False)
    assert "none is needed" in second.remedy


def exact_shapes(applied):
    fast = on_xla(
        lambda x: x + 1, dynamic=True, shapes="bucket" if applied else "exact", cache=False
    )
    for n in (9, 10, 11):
        fast(ones(n))


def an_op_that_cannot_be_padded(applied):
    fast = on_xla(lambda x: torch.fft.rfft(x).abs(), dynamic=True, cache=False)
    for n in (9, 10, 11):
        fast(F.pad(ones(n), (0, 16 - n)) if applied else ones(n))


@pytest.mark.parametrize(
    ("scenario", "words"),
    [(exact_shapes, "{'shapes': 'bucket'}"), (an_op_that_cannot_be_padded, "a few sizes yourself")],
)
def test_a_remedy_for_an_exact_size_saves_compilations(scenario, words):
    [graph] = explained(scenario, False)
    assert len(graph.executables) == 3 and words in graph.executables[-1].remedy
    [graph] = explained(scenario, True)
    assert len(graph.executables) < 3
