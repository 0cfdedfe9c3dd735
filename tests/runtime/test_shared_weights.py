"""Weights that something else can reach stay shared, and private ones cost nothing per call."""

import gc
import mmap
import threading
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import dynaxla
from tests.helpers import IS_OLDEST_TORCH, on_xla, writable_export

OPTIONS = {"defaults": {}, "freeze": {"freeze": True}, "device": {"device": "cpu"}}
with_any_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


class Block(nn.Module):
    """`freeze` merges the two linear layers, and so keeps a copy of their weights."""

    def __init__(self, width=16):
        super().__init__()
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.a(x) * self.b(x)


def saved(path):
    """A file whose tensors are not aligned."""
    safetensors.torch.save_file(Block().state_dict(), path, {"note": "x" * 9})
    assert all(x.data_ptr() % 64 for x in safetensors.torch.load_file(path).values())
    return path


def mapped_by_numpy(path):
    array = np.memmap(path, np.float32, "c", offset=4, shape=(16, 16))
    return torch.from_numpy(array), array


def mapped_by_python(path):
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    tensor = torch.frombuffer(memory, dtype=torch.float32, count=256, offset=4)
    return tensor.view(16, 16), np.frombuffer(memory, np.float32, 256, 4)


def mapped_for_all_processes(path):
    storage = torch.UntypedStorage.from_file(str(path), True, 1028)
    return torch.empty(0).set_(storage[4:]).view(16, 16), np.memmap(path, np.float32, "r+")


def sliced_from_a_storage(_):
    flat = torch.ones(257)
    return torch.empty(0).set_(flat.untyped_storage()[4:]).view(16, 16), flat


def viewed_by(make_view):
    def make(_):
        tensor = torch.ones(257)[1:].view(16, 16).detach()
        return tensor, make_view(tensor)

    return make


@with_any_options
@torch.no_grad()
def test_a_write_from_outside_is_seen(options, tmp_path):
    sources = [mapped_by_numpy, mapped_by_python, mapped_for_all_processes, sliced_from_a_storage]
    sources += map(viewed_by, [torch.Tensor.numpy, writable_export, torch.Tensor.detach])
    model, x = Block(), torch.randn(4, 16)
    fast = on_xla(model, **options)
    for number, source in enumerate(sources):
        np.ones(257, np.float32).tofile(path := tmp_path / str(number))
        tensor, other = source(path)
        model.a.weight = nn.Parameter(tensor)
        del tensor
        for _ in range(3):
            fast(x)
        other *= 2
        assert model.a.weight[0, 0] == 2
        assert_close(fast(x), model(x))
        assert list(dynaxla.explain(fast, x).shared_weights) == ["self.a.weight"]


@with_any_options
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_export_of_a_frozen_parameter_itself_is_seen(options, mode):
    model, x = Block(), torch.randn(4, 16)
    model.a.weight = nn.Parameter(torch.ones(257)[1:].view(16, 16), requires_grad=False)
    fast, array = mode()(on_xla(model, **options)), writable_export(model.a.weight)
    for _ in range(3):
        fast(x)
    array *= 2
    assert model.a.weight[0, 0] == 2
    assert_close(fast(x), model(x))
    del array
    fast(x)
    assert not dynaxla.explain(fast, x).shared_weights


@pytest.mark.parametrize("options", ["freeze", "device"])
@torch.no_grad()
def test_a_write_through_an_array_that_came_after_a_state_dict(options):
    for as_array in (torch.Tensor.numpy, writable_export):
        model, x = Block(), torch.randn(4, 16)
        fast = on_xla(model, **OPTIONS[options])
        as_array(model.a.weight.detach()).mean()
        state = model.state_dict()
        fast(x)
        del state
        array = as_array(model.a.weight.detach())
        fast(x)
        array *= 2
        assert_close(fast(x), model(x))


@with_any_options
@torch.no_grad()
def test_weights_from_a_file_are_moved_once_nothing_else_holds_them(options, tmp_path):
    model, x = Block(), torch.randn(4, 16)
    state = safetensors.torch.load_file(saved(tmp_path / "weights"))
    model.load_state_dict(state, assign=True)
    fast, want = on_xla(model, **options), model(x)
    assert_close(fast(x), want)
    assert "on every call, because" in str(dynaxla.explain(fast, x))
    state["a.weight"].neg_()
    state["a.bias"].neg_()
    del state
    assert_close(fast(x), -want)
    assert not dynaxla.explain(fast, x).shared_weights
    assert not any(weight.data_ptr() % 64 for weight in model.parameters())


def test_ties_and_buffers_move_along(tmp_path):
    state = safetensors.torch.load_file(saved(tmp_path / "weights"))
    model, x = Block(), torch.randn(4, 16)
    model.a.weight, model.b.weight = (nn.Parameter(state["a.weight"]) for _ in range(2))
    del model.a.bias
    model.a.register_buffer("bias", state["a.bias"])
    del state
    assert_close(on_xla(model)(x), model(x))
    assert model.a.weight.data_ptr() == model.b.weight.data_ptr()
    # torch 2.11 cannot move a view along, so there they have to stay.
    assert [bool(x.data_ptr() % 64) for x in (model.a.weight, model.a.bias)] == [
        IS_OLDEST_TORCH
    ] * 2


@pytest.mark.parametrize("options", ["defaults", "freeze"])
@torch.no_grad()
def test_the_collectors_objects_are_left_alone(options, tmp_path, monkeypatch):
    """Taking a reference to a tuple that another thread is building raises SystemError there."""
    model, x, errors, done = Block(), torch.randn(4, 16), [], threading.Event()
    fast, path = on_xla(model, **OPTIONS[options]), saved(tmp_path / "weights")
    fast(x)
    monkeypatch.setattr(gc, "get_objects", None)

    def unrelated():
        while not done.is_set():
            try:
                tuple(time.sleep(1e-3) for _ in range(1))
            except SystemError as error:
                errors.append(error)

    (thread := threading.Thread(target=unrelated)).start()
    try:
        for _ in range(2):
            model.load_state_dict(state := safetensors.torch.load_file(path), assign=True)
            assert_close(fast(x), model(x))
    finally:
        done.set()
        thread.join()
    assert state and not errors


@pytest.mark.parametrize("options", ["freeze", "device"])
@torch.no_grad()
def test_weights_are_reloaded_while_another_thread_serves(options):
    model, x = Block(256), 8 * torch.randn(4, 256)
    fast, versions = on_xla(model, **OPTIONS[options]), [Block(256).state_dict() for _ in range(2)]
    fast(x)
    for turn in range(40):
        loader = threading.Thread(target=model.load_state_dict, args=[versions[turn % 2]])
        loader.start()
        while loader.is_alive():
            fast(x)
        assert_close(fast(x), model(x), atol=1e-3, rtol=1e-3)
