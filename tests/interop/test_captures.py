"""A JAX function is traced again after anything that it reads has changed, and only then."""

import argparse
import collections
import dataclasses
import functools
import operator
import os
import types

import jax
import numpy as np
import pytest
import torch
from torch import nn

import dynaxla
from dynaxla.interop.captures import snapshot
from tests.helpers import on_xla


@dataclasses.dataclass
class Plain:
    scale: float = 2.0
    step: int = 0

    def __getitem__(self, key):
        return self.scale

    @functools.cached_property
    def lazily(self):
        return self.scale

    @property
    def doubled(self):
        return 2 * self.scale


@dataclasses.dataclass(slots=True)
class WithSlots:
    scale: float = 2.0
    step: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    scale: float = 2.0


class WithProperty:
    _scale = 2.0

    @property
    def scale(self):
        return self._scale

    @scale.setter
    def scale(self, value):
        self._scale = value


class Forwarding:
    def __init__(self):
        vars(self)["inner"] = Plain()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)


class Annotated(dict):
    scale = 2.0


def fresh_class():
    class Settings:
        scale = 2.0

        @classmethod
        def get(cls):
            return cls.scale

    return Settings


def matched(config):
    match config:
        case Plain(value):
            return value


def namespace():
    return argparse.Namespace(scale=2.0)


as_tuple, get_scale = dataclasses.astuple, operator.attrgetter("scale")
READERS = {
    "slots": (WithSlots, lambda c: c.scale),
    "property": (WithProperty, lambda c: c.scale),
    "derived property": (Plain, lambda c: c.doubled),
    "cached property": (Plain, lambda c: c.lazily),
    "special method": (Plain, lambda c: c[0]),
    "class method": (fresh_class, lambda c: c.get()),
    "__getattr__": (Forwarding, lambda c: c.scale),
    "vars": (namespace, lambda c: dict(**vars(c))),
    "__dict__": (Plain, lambda c: c.__dict__["scale"]),
    "getattr": (Plain, lambda c: getattr(c, "scale", 1)),
    "computed getattr": (WithSlots, lambda c, end="le": getattr(c, "sca" + end)),
    "asdict": (WithSlots, lambda c: dataclasses.asdict(c)),
    "renamed astuple": (Plain, lambda c: as_tuple(c)),
    "attrgetter": (Plain, lambda c: get_scale(c)),
    "match": (Plain, matched),
    "pytree": (Tree, lambda c: jax.tree.leaves(c)),
    "dict subclass": (Annotated, lambda c: c.scale),
    "function attribute": (lambda: lambda: None, lambda c: getattr(c, "scale", 2.0)),
    "module": (lambda: types.ModuleType("settings"), lambda c: vars(c).get("scale")),
}


@pytest.mark.parametrize(("make", "read"), READERS.values(), ids=READERS)
def test_a_changed_attribute_is_seen(make, read):
    config = make()
    before = snapshot(function := lambda: read(config))
    assert snapshot(function) == before
    config.scale = 3.0
    assert snapshot(function) != before


CONTAINERS = {
    "deque": (collections.deque([1]), lambda c: c),
    "UserDict": (collections.UserDict({0: 1}), lambda c: c),
    "proxy": ({0: 1}, types.MappingProxyType),
    "view": ({0: 1}, dict.values),
    "bound method": ({0: 1}, lambda c: c.get),
    "bytearray": (bytearray(1), lambda c: c),
    "array of objects": ([1], lambda c: np.array([c, None], object)),
    "tensor": (torch.ones(1), lambda c: c),
    "submodule": (torch.ones(1), lambda c: nn.Sequential(nn.ParameterDict({"w": c}))),
}


@pytest.mark.parametrize(("items", "wrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_a_changed_item_is_seen(items, wrap):
    held = wrap(items)
    before = snapshot(function := lambda: held[0].w.item())
    assert snapshot(function) == before
    items[0] = 2
    assert snapshot(function) != before


def test_a_changed_variable_is_seen(monkeypatch):
    before = snapshot(function := lambda: float(os.environ.get("GAIN", "1")))
    monkeypatch.setenv("GAIN", "2")
    assert snapshot(function) != before


@pytest.mark.parametrize("kind", [Plain, WithSlots])
def test_what_is_not_read_may_change(kind):
    config, layer, name = kind(), nn.Linear(2, 2), "relu"

    def function(x):
        assert isinstance(config, kind)
        return getattr(jax.nn, name)(x).reshape(layer.weight.shape) * getattr(config, "scale", 1)

    before = snapshot(function)
    config.step += 1
    nn.init.zeros_(layer.weight)
    assert snapshot(function) == before


def test_the_result_follows_in_eager_and_compiled():
    config, x, got = WithSlots(), torch.ones(1), []
    scaled = dynaxla.from_jax(lambda x: x * dataclasses.asdict(config)["scale"])
    fast = on_xla(lambda x: scaled(x) + 0)
    for config.scale in (2.0, 3.0):
        got += [scaled(x).item(), fast(x).item()]
    assert got == [2, 2, 3, 3]


def test_a_write_in_the_compiled_function_itself_is_seen():
    config, table, shift = Plain(), {"gain": 1.0}, 0.0
    scaled = dynaxla.from_jax(lambda x: x * config.scale * table["gain"] + shift)

    def model(x):
        nonlocal shift
        config.scale = 3.0
        first = scaled(x)
        table["gain"] = 2.0
        second = scaled(x)
        shift = 1.0
        return torch.cat([first, second, scaled(x)])

    def counting(x):
        config.step = 1
        return scaled(x)

    assert on_xla(model, fullgraph=False)(torch.ones(1)).tolist() == [3, 6, 7]
    assert on_xla(counting)(torch.ones(1)).item() == 7


@pytest.mark.parametrize("as_array", [False, True])
def test_an_in_place_write_earlier_in_the_graph_is_seen(as_array):
    scale = torch.ones(3)
    read = scale.numpy() if as_array else scale
    scaled = dynaxla.from_jax(lambda x: x * np.asarray(read))

    def step(x):
        scale[1:].add_(1)
        return scaled(x) + 1

    fast = torch.compile(step, backend="dynaxla")
    for _ in range(3):
        assert torch.equal(fast(torch.ones(3)), scale + 1)
    assert scale.tolist() == [1, 4, 4] and dynaxla.stats().executions
