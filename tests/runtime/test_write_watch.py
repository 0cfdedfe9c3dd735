"""The detector of changed weights."""

import copy
import ctypes
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from dynaxla.compat import tensors
from dynaxla.runtime.weights import watch as watching
from dynaxla.runtime.weights.sharing import Sharing
from tests.helpers import writable_export


class Watch(watching.Watch):
    """As in a call that was given this tensor alone."""

    def unchanged(self, tensor):
        return super().unchanged(tensor, Sharing([tensor], is_training=False))


@pytest.fixture(autouse=True)
def no_other_threads(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)


def watch(weights, exact=False):
    return [Watch(weight, Sharing(weights, is_training=False), exact) for weight in weights]


def step(**options):
    def run(weight):
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], **options).step()

    return run


def refill(storage):
    # torch 2.13 cannot resize a storage that is still copy-on-write.
    storage.data_ptr()
    storage.resize_(0).resize_(256).fill_(0)


WRITES = {
    "add_": lambda w: w.add_(1),
    "AdamW": step(),
    "AdamW foreach": step(foreach=True),
    "AdamW fused": step(fused=True),
    ".data.add_": lambda w: w.data.add_(1),
    ".data[0] = 0": lambda w: w.data.__setitem__(0, 0),
    ".data = new": lambda w: setattr(w, "data", torch.randn(8, 8)),
    "numpy": lambda w: np.copyto(w.detach().numpy(), 0),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "swap": lambda w: torch.utils.swap_tensors(w, nn.Parameter(torch.randn(8, 8))),
    "shared, then written": lambda w: w.share_memory_().data.add_(1),
    "freed and refilled": lambda w: refill(w.untyped_storage()),
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_each_watcher_sees_each_kind_of_write(write, exact):
    weight = nn.Parameter(torch.randn(8, 8))
    [first], [second] = watch([weight], exact), watch([weight], exact)
    assert first.is_free and first.unchanged(weight) and second.unchanged(weight)
    with torch.no_grad():
        WRITES[write](weight)
    assert not first.unchanged(weight)
    [renewed] = watch([weight], exact)
    assert renewed.unchanged(weight) and not second.unchanged(weight)


def test_reading_is_no_write():
    model = nn.Linear(8, 8)
    address = model.weight.data_ptr()
    [watched] = watch([model.weight])
    state = model.state_dict()
    model(torch.ones(2, 8)).sum().backward()
    copy.deepcopy(state["weight"].clone())
    assert tensors.address_of(model.weight) == tensors._address_in_storage(model.weight) == address
    assert watched.is_free and watched.unchanged(model.weight)
    assert pickle.loads(pickle.dumps(model)).weight.equal(model.weight)


def test_an_exact_watch_forgives_a_writable_pointer():
    weight = torch.randn(8)
    [exact], [cheap] = watch([weight], exact=True), watch([weight])
    weight.data_ptr()
    assert exact.unchanged(weight) and exact.is_free and not cheap.unchanged(weight)
    weight.data.add_(1)
    assert not exact.unchanged(weight)


def with_view(make_view):
    tensor = torch.zeros(8)
    return tensor, make_view(tensor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.from_numpy(array := np.zeros(8)), array),
        lambda: with_view(torch.Tensor.numpy),
        lambda: with_view(writable_export),
        lambda: (shared := torch.zeros(8).share_memory_(), shared.data),
    ],
)
def test_memory_that_others_can_write_is_hashed(make):
    tensor, other = make()
    [watched] = watch([tensor])
    assert not watched.is_free and watched.unchanged(tensor)
    torch.from_dlpack(other)[3] = 1
    assert not watched.unchanged(tensor)


def test_mapped_inference_and_empty_tensors_are_watched_for_free(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(64)}, tmp_path / "w")
    with torch.inference_mode():
        watched = [safetensors.torch.load_file(tmp_path / "w")["w"], torch.ones(3)]
        for tensor, found in zip(watched, watch(watched), strict=True):
            assert found.is_free and found.unchanged(tensor) and tensor.eq(1).all()
            assert not found.unchanged(tensor.add_(1))
    assert watch([empty := torch.ones(0)], exact=True)[0].unchanged(empty)


def test_a_watch_keeps_nothing_alive():
    weight = torch.ones(8)
    [watched], storage = watch([weight]), weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert storage() is None and not watched.unchanged(torch.ones(8))


def test_a_shared_tensor_is_guarded_once_it_is_private_again():
    weight = torch.ones(8)
    array = weight.numpy()
    [watched] = watch([weight])
    assert watched.unchanged(weight) and not watched.is_free
    del array
    assert watched.unchanged(weight) and watched.is_free


def test_a_write_that_no_counter_shows_may_be_under_way_in_another_thread(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    with torch.inference_mode():
        weights = [torch.ones(8), torch.ones(8)]
    under_way = (ctypes.c_float * 8).from_address(weights[0].data_ptr())
    written, quiet = watch(weights)
    under_way[7] = 2
    assert not written.unchanged(weights[0])
    later = watching.time.monotonic() + watching._LONGEST_WRITE
    monkeypatch.setattr(watching.time, "monotonic", lambda: later)
    assert quiet.unchanged(weights[1]) and quiet.is_free
