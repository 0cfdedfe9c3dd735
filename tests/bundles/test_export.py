import collections
import copy
import dataclasses
import json

import pytest
import torch
from torch import nn
from torch.export import Dim
from transformers import GPT2Config, GPT2LMHeadModel

import dynaxla
from tests.helpers import assert_same

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Summary:
    total: torch.Tensor
    note: torch.Tensor | None = None


torch.export.register_dataclass(Summary, serialized_type_name="tests.Summary")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.head.weight = self.embedding.weight
        self.unused = nn.Linear(3, 3)
        self.register_buffer("shift", torch.randn(8), persistent=False)

    def forward(self, tokens):
        x = nn.functional.gelu(self.embedding(tokens) + self.shift).unsqueeze(1)
        x = nn.functional.scaled_dot_product_attention(x, x, x)[:, 0]
        return self.head(x) * torch.tensor([2.0]), x.mean((0, 1))


@pytest.fixture
def round_trip(tmp_path):
    def export_save_and_load(*args, **kwargs):
        dynaxla.export(*args, **kwargs).save(tmp_path / "bundle")
        return dynaxla.load(tmp_path / "bundle")

    return export_save_and_load


def tokens(*shape):
    return torch.randint(20, shape)


def export_encoder(model, export=dynaxla.export):
    shapes = {"tokens": {0: Dim("batch", max=64), 1: Dim("length")}}
    buckets = {"batch": [1, 4], "length": [8, 16]}
    return export(model, (tokens(2, 5),), dynamic_shapes=shapes, buckets=buckets)


@torch.no_grad()
def test_one_program_serves_each_bucket(round_trip, tmp_path):
    model = Encoder()
    bundle = export_encoder(model, round_trip)
    for shape in [(1, 1), (1, 8), (2, 1), (3, 7), (4, 8), (2, 9), (4, 16)]:
        x = tokens(*shape[::-1]).T
        assert_same(bundle(x), model(x))
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().executions) == (3, 7)
    assert repr(bundle) == "<Bundle Encoder(tokens), buckets {'batch': [1, 4], 'length': [8, 16]}>"
    operands = json.loads((tmp_path / "bundle/signature.json").read_text())["operands"]
    weights = {operand["weight"] for operand in operands if "weight" in operand}
    assert len(weights) == 4, "the tied weight once, a bias, a buffer and a constant"


def test_calls_that_do_not_fit_are_refused():
    bundle = export_encoder(Encoder())
    for call, message in [
        (lambda: bundle(tokens(2, 17)), r"length is 17, beyond the bundle's buckets \[8, 16\]"),
        (lambda: bundle(tokens(0, 3)), "batch is 0"),
        (lambda: bundle(tokens(2, 3).double()), "tokens must be torch.int64, not torch.float64"),
        (lambda: bundle(tokens(3)), r"must have the shape \[batch, length\], not \[3\]"),
        (lambda: bundle([[1, 2]]), "tokens must be a tensor, not list"),
        (lambda: bundle(tokens(2, 3).to("meta")), "on meta"),
        (lambda: bundle(), r"takes \(tokens\), not \(\)"),
        (lambda: bundle(ids=tokens(2, 3)), r"takes \(tokens\), not \(ids=...\)"),
    ]:
        with pytest.raises(dynaxla.DynaxlaError, match=message):
            call()
    with pytest.raises(IndexError, match=r"aten\.embedding"):
        bundle(torch.tensor([[3, 20]]))
    assert bundle(tokens=tokens(1, 2))[0].shape == (1, 2, 20)


def test_nesting_constants_and_views_survive(round_trip):
    def fn(batch, times, *, mode):
        x = batch["parts"][0] * times + batch["parts"][1].low
        views = [x.T, x[1:], batch["parts"][0]]
        return {"views": views, "top": x.max(0), "sum": Summary(x.sum()), "rest": (None, mode, 3)}

    def batch():
        return {"parts": [torch.randn(4, 3).T, Pair(torch.randn(4), torch.randn(1))]}

    bundle, given = round_trip(fn, (batch(), 2), {"mode": "a"}), batch()
    got, want = bundle(given, 2, mode="a"), fn(given, 2, mode="a")
    torch.testing.assert_close(got["views"], want["views"])
    torch.testing.assert_close(got["top"].indices, want["top"].indices)
    assert got["sum"].total is got["sum"]["total"] is got["sum"][0]
    assert got["rest"] == (None, "a", 3)
    with pytest.raises(dynaxla.DynaxlaError, match="times was fixed at 2"):
        bundle(given, 3, mode="a")
    with pytest.raises(dynaxla.DynaxlaError, match=r"batch\['parts'\] must be a list of 2 items"):
        bundle({"parts": []}, 2, mode="a")


def test_sizes_may_be_derived_passed_and_returned(round_trip):
    def fn(x, y, count):
        joined = torch.cat([x, y]) / x.shape[0] ** 0.5
        return joined[:, None] + torch.arange(count), x.shape[0] * count

    n = Dim("n", min=3, max=12)
    shapes = ({0: n}, {0: 2 * n + 1}, Dim.DYNAMIC)
    example = (torch.randn(4), torch.randn(9), 5)
    bundle = round_trip(fn, example, dynamic_shapes=shapes, buckets={"count": [8]})
    assert bundle.signature["sizes"]["n"]["buckets"] == [4, 8, 12]
    x, y = torch.randn(5), torch.randn(11)
    assert_same(bundle(x, y, 3), fn(x, y, 3))
    with pytest.raises(dynaxla.DynaxlaError, match=r"axis 0 of y is 10, but must be 11"):
        bundle(x, y[1:], 3)
    with pytest.raises(dynaxla.DynaxlaError, match="n is 2, but the bundle was exported for 3 up"):
        bundle(x[:2], y[:5], 3)


@pytest.mark.parametrize(("strict", "through_file"), [(False, False), (False, True), (True, False)])
def test_an_exported_program_keeps_its_assumptions(round_trip, tmp_path, strict, through_file):
    class Branching(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] % 3 == 0 else x

    program = torch.export.export(
        Branching(), (torch.ones(6),), dynamic_shapes=[{0: Dim.AUTO}], strict=strict
    )
    if through_file:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    bundle = round_trip(program, buckets={"x[0]": [16]})
    assert_same(bundle(torch.ones(9)), torch.full((9,), 2.0))
    with pytest.raises(dynaxla.DynaxlaError, match=r"needs \(x\[0\] % 3\) == 0"):
        bundle(torch.ones(8))


@torch.no_grad()
def test_writes_and_draws_happen_on_every_call(round_trip):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.mul_(2).sum(0)
            return self.total * 1, torch.rand(4)

    model = Stateful()
    eager = copy.deepcopy(model)
    bundle = round_trip(model, (torch.ones(2, 3),), dynamic_shapes=[{0: Dim("n")}], buckets=[8])
    draws = []
    for seed in (1, 2, 1):
        x = torch.randn(5, 3)
        y = x.clone()
        torch.manual_seed(seed)
        total, draw = bundle(x)
        assert_same((total, x), (eager(y)[0], y))
        draws.append(draw.tolist())
    assert draws[0] == draws[2] != draws[1]
    assert not model.total.any()


@torch.no_grad()
def test_a_convnet_in_bfloat16_channels_last_behind_torch_compile(round_trip):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval()
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(2, 3, 8, 8).to(torch.bfloat16, memory_format=torch.channels_last)
    bundle = round_trip(torch.compile(model, backend="dynaxla"), (x,))
    torch.testing.assert_close(bundle(x), model(x), rtol=2e-2, atol=2e-2)


def test_a_row_of_a_cache_is_written():
    def step(cache, position, row):
        cache.index_copy_(0, position, row)
        cache[0, :2] += 1
        return cache.sum(0)

    bundle = dynaxla.export(step, (torch.zeros(64, 4), torch.tensor([1]), torch.ones(1, 4)))
    got, want = torch.zeros(64, 4), torch.zeros(64, 4)
    for position in torch.tensor([[3], [7]]):
        row = torch.randn(1, 4)
        assert_same((bundle(got, position, row), got), (step(want, position, row), want))


def test_an_example_that_is_passed_twice_stands_for_two_inputs():
    x, y = torch.randn(2, 3)
    assert_same(dynaxla.export(torch.sub, (x, x))(x, y), x - y)


@pytest.mark.slow
@torch.no_grad()
def test_a_language_model_with_a_mask():
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 20, "use_cache": False}
    model = GPT2LMHeadModel(GPT2Config(**sizes)).eval()
    example = {"input_ids": tokens(2, 5), "attention_mask": torch.ones(2, 5, dtype=torch.long)}
    shapes = torch.export.ShapesCollection()
    axes = {0: Dim("batch"), 1: Dim("length", max=64)}
    for tensor in example.values():
        shapes[tensor] = axes
    buckets = {axes[0]: [4], "length": [8]}
    bundle = dynaxla.export(model, (), example, dynamic_shapes=shapes, buckets=buckets)
    for length in (1, 7):
        mask = (torch.arange(length) <= torch.tensor([[6], [2], [4]])).long()
        inputs = {"input_ids": tokens(3, length), "attention_mask": mask}
        assert_same(bundle(**inputs).logits, model(**inputs).logits)


def test_control_flow_is_exported(round_trip):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    bundle = round_trip(fn, (torch.ones(3),))
    for x in (torch.ones(3), -torch.ones(3)):
        assert_same(bundle(x), x.sin() if x[0] > 0 else x.cos())


def test_a_size_that_cannot_be_padded_needs_each_value_stated():
    def fn(x):
        return torch.fft.fft(x).abs()

    example, shapes = (torch.randn(6),), [{0: Dim("n", max=32)}]
    with pytest.raises(dynaxla.DynaxlaError, match=r"n cannot be padded: aten\._fft"):
        dynaxla.export(fn, example, dynamic_shapes=shapes)
    with pytest.warns(UserWarning, match=r"takes only n in \[6, 10\]"):
        bundle = dynaxla.export(fn, example, dynamic_shapes=shapes, buckets=[6, 10])
    x = torch.randn(10)
    assert_same(bundle(x), fn(x))
    with pytest.raises(dynaxla.DynaxlaError, match=r"n is 7, but must be one of \[6, 10\]"):
        bundle(x[:7])


@torch.library.custom_op("bundle_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (lambda x: halve(x) + 1, "bundle_tests.halve"),
        (lambda x: x.nonzero() + 1, "aten.nonzero"),
        (lambda x: torch.ones(x.long().sum().item()), "aten._local_scalar_dense"),
    ],
)
def test_what_would_leave_xla_is_refused_by_name(fn, named):
    class Model(nn.Module):
        def forward(self, x):
            return fn(x)

    with pytest.raises(dynaxla.FallbackError, match=rf"cannot export {named}.*test_export\.py:\d+"):
        dynaxla.export(Model(), (torch.ones(3),))


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        (None, "the size n has no maximum"),
        ({"m": [4]}, "buckets names 'm', but the dynamic sizes are n"),
        ([0, 4], "positive integers"),
        ([2], "below its minimum of 3"),
    ],
)
def test_bad_buckets_are_refused(buckets, message):
    shapes = [{0: Dim("n", min=3)}]
    with pytest.raises(dynaxla.DynaxlaError, match=message):
        dynaxla.export(nn.Tanh(), (torch.ones(4),), dynamic_shapes=shapes, buckets=buckets)
