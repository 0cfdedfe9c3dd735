"""One graph on four CPU devices."""

import collections
import re

import pytest
import torch
from torch import nn

import dynaxla
from dynaxla.compat import xla
from tests.devices.models import BLOCKS, TENSOR_PARALLEL, Transformer, gradients, tokens
from tests.helpers import assert_same, on_xla

COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def collectives(monkeypatch):
    """Those of each executable, as XLA has partitioned it."""
    found, compile_module = [], xla.compile_module

    def noting(*args):
        executable = compile_module(*args)
        [module] = executable.loaded.hlo_modules()
        found.append(collections.Counter(COLLECTIVE.findall(module.to_string())))
        return executable

    monkeypatch.setattr(xla, "compile_module", noting)
    return found


@pytest.mark.slow
def test_data_parallel_inference_needs_no_collective_at_any_size(collectives):
    model = Transformer(blocks=1)
    fast = on_xla(model, mesh={"data": 4}, shard={"ids": ("data",)})
    with torch.no_grad():
        for batch, length in ((4, 6), (8, 9), (7, 5)):
            ids = tokens(batch, length)
            assert_same(fast(ids), model(ids), **CLOSE)
        ids[6, 2] = 1000
        with pytest.raises(IndexError, match="index out of range"):
            fast(ids)
    assert collectives and not any(collectives)
    assert dynaxla.stats().weight_uploads == len(list(model.parameters()))


def test_torchs_own_layer_puts_the_batch_second_and_needs_none_either(collectives):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    fast, x = on_xla(layer, mesh={"data": 4}, shard={"src": ("data",)}), torch.randn(4, 6, 16)
    with torch.no_grad():
        assert_same(fast(x), layer(x), **CLOSE)
    assert collectives == [{}]


def test_tensor_parallel_inference_has_two_all_reduces_a_block(collectives):
    model, ids = Transformer(), tokens(2, 6)
    with torch.no_grad():
        fast = on_xla(model, mesh={"model": 4}, shard=TENSOR_PARALLEL)
        report = dynaxla.explain(fast, ids)
        assert_same(report.result, model(ids), **CLOSE)
    assert collectives == [{"all-reduce": 2 * BLOCKS}]
    assert 'sdy.mesh @mesh = <["model"=4]>' in report.stablehlo


def test_training_on_both_axes_with_padded_sizes(collectives):
    model = Transformer(blocks=1)
    shard = TENSOR_PARALLEL | {"ids": ("data",)}
    fast = on_xla(model, mesh={"data": 2, "model": 2}, shard=shard)
    for batch, length in ((4, 6), (3, 9)):
        ids = tokens(batch, length)
        assert_same(gradients(model, fast, ids), gradients(model, model, ids), **CLOSE)
    forward, backward = collectives[:2]
    assert forward == {"all-reduce": 2} and set(backward) == {"all-reduce"}
    assert dynaxla.stats().weight_uploads == len(list(model.parameters()))


def test_a_split_survives_a_graph_break_and_the_disk_cache():
    def fn(x, w):
        y = (x @ w).T.sin()
        torch._dynamo.graph_break()
        return y.cos()

    options = {"mesh": {"a": 2, "b": 2}, "shard": {"x": [("a", "b")]}, "verify": True}
    x, w = torch.randn(8, 3), torch.randn(3, 5)
    for _ in range(2):
        torch._dynamo.reset()
        report = dynaxla.explain(on_xla(fn, fullgraph=False, **options), x, w)
        assert_same(report.result, fn(x, w))
        assert report.stablehlo.count('[{"a", "b"}, {}]') == 2
    assert dynaxla.stats().disk_hits == dynaxla.stats().xla_compiles == 2


def test_names_are_those_of_the_state_dict_and_of_forward():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(2, 4)
    shard = {"0.weight": "b", "[1].weight": (None, "b"), "input": "a"}
    report = dynaxla.explain(on_xla(model, mesh={"a": 2, "b": 2}, shard=shard), x)
    assert_same(report.result, model(x))
    assert (report.stablehlo.count('{"a"}'), report.stablehlo.count('{"b"}')) == (1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": {"*kernel": ("a",)}}, r"'\*kernel' matches no parameter.*input, weight"),
        ({"shard": {"weight": (None, "a")}}, "axis 1 of .*weight over a.* 3 is not divisible by 2"),
        ({"shard": {"bias": ("a", None)}}, "2 axes, but .*bias has only 1"),
        ({"shard": {"bias": ("b",)}}, "'b', which is no axis of the mesh"),
        ({"shard": {"weight": ("a", "a")}}, "twice"),
        ({"shard": {"weight": (1,)}}, "must be a dict from globs"),
        ({"shard": {"weight": ("a",)}, "mesh": {}}, "needs the option 'mesh'"),
        ({"mesh": {"a": 0}}, "positive sizes"),
        ({"mesh": [2, 2]}, "must be a dict"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message) as caught:
        on_xla(nn.Linear(3, 4), **{"mesh": {"a": 2}} | options)(torch.ones(2, 3))
    assert isinstance(caught.value.inner_exception, dynaxla.OptionError)


def test_a_size_that_cannot_be_padded_must_divide():
    fast = on_xla(lambda x: torch.fft.fft(x), dynamic=True, mesh={"a": 2}, shard={"x": ("a",)})
    with pytest.raises(dynaxla.OptionError, match="5 is not divisible by 2, and cannot be padded"):
        fast(torch.ones(5))
