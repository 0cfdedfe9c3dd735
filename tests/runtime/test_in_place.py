"""An input that stays in place is not imported again, and nothing else about it is assumed."""

import gc
import weakref

import pytest
import torch

from dynaxla.compat import xla
from tests.helpers import assert_same, on_xla


def double(x):
    return x * 2


def settled(x):
    fast = on_xla(double)
    for _ in range(3):
        assert_same(fast(x), double(x))
    return fast


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_it_is_not_imported_again(dtype, monkeypatch):
    x = torch.arange(12).view(3, 4).t().to(dtype)
    fast = settled(x)
    monkeypatch.setattr(xla, "buffer_from_dlpack", None)
    x.copy_(x.flip(0))
    assert_same(fast(x), double(x))


def regrow(x):
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(x.nbytes)


CHANGES = {
    "nothing": lambda x: None,
    "share_memory": torch.Tensor.share_memory_,
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, torch.empty(8)),
    "set": lambda x: x.set_(torch.empty(8)),
    "storage resized": regrow,
}


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_writes_that_torch_does_not_count_are_seen(offset):
    memory = torch.randn(9)
    x = memory[offset:][:8]
    fast = settled(x)
    memory.numpy()[:] = 5
    assert fast(x).tolist() == [10] * 8


@pytest.mark.parametrize("change", CHANGES)
def test_it_may_move(change):
    x = torch.randn(8)
    fast = settled(x)
    CHANGES[change](x)
    for value in range(3):
        assert fast(x.fill_(value)).tolist() == [2 * value] * 8


def test_it_is_not_kept_alive():
    x = torch.randn(8)
    fast, storage = settled(x), weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None
    assert fast(torch.ones(8)).tolist() == [2] * 8


def test_saved_tensor_that_comes_back_transposed_at_the_same_address():
    x, fast = torch.randn(4, 4, requires_grad=True), on_xla(lambda x: x.square().sum())
    for unpack in (torch.Tensor.detach,) * 3 + (torch.Tensor.t,):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            [grad] = torch.autograd.grad(fast(x), x)
        torch.testing.assert_close(grad, 2 * unpack(x))


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_a_tensor_of_which_dynamo_checks_only_the_identity(options):
    state, x = torch.randn(8, 8), torch.zeros(1)
    torch._dynamo.mark_static_address(state, guard=True)
    fast = on_xla(lambda x: x + state, **options)
    for change in (
        state.t_,
        lambda: state.as_strided_((8, 8), (0, 1)),
        lambda: state.resize_(4, 4),
    ):
        for _ in range(3):
            fast(x)
        change()
        torch.testing.assert_close(fast(x), state)


@pytest.mark.parametrize("earlier_calls", [0, 3], ids=["transferred", "viewed"])
def test_memory_outlives_data_that_is_replaced_during_the_call(earlier_calls, monkeypatch):
    """As another thread may do."""
    layer, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.ones(8)
    fast, want, execute = on_xla(layer), layer(x), xla.execute
    for _ in range(earlier_calls):
        fast(x)

    def replacing(*args):
        for tensor in (layer.weight, x):
            storage = weakref.ref(tensor.untyped_storage())
            tensor.data = torch.zeros_like(tensor)
            assert storage() is not None
        return execute(*args)

    monkeypatch.setattr(xla, "execute", replacing)
    assert_same(fast(x), want)
