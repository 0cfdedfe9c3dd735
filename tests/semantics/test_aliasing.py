"""Writes and views that AOTAutograd alone gets wrong."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dynaxla
from tests.helpers import on_xla, value_and_grads


def numbers(n):
    return torch.arange(float(n))


def check_calls(fn, *makers):
    """Results, and the whole memory behind each input. Each maker gives one call's arguments."""
    fast = on_xla(fn)
    for make in makers:
        outcomes = []
        for run in (fast, fn):
            inputs = make()
            result = run(*inputs)
            outcomes.append((result, [x.new_empty(0).set_(x.untyped_storage()) for x in inputs]))
        assert_close(*outcomes, rtol=0, atol=0)


VIEWS = {
    "windows with gaps": lambda x: x.unfold(0, 2, 3),
    "windows with a tail": lambda x: x.unfold(0, 2, 2),
    "windows that overlap": lambda x: x.unfold(0, 3, 1),
    "a row of an expansion": lambda x: x.expand(3, -1)[1],
    "strides of a slice": lambda x: x[1:].as_strided((2,), (2,)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view_of_an_input(view):
    def fn(x):
        view(x).add_(1)
        return x * 2

    # The input moves in its storage, and then changes its size.
    check_calls(fn, lambda: [numbers(5)], lambda: [numbers(7)[2:]], lambda: [numbers(15)[1::2]])
    assert dynaxla.stats().executions == 3


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_gradient_of_a_write_through_a_view(view):
    def fn(x):
        y = x * x
        view(y).mul_(2)
        return y * y

    assert_close(*(value_and_grads(f, numbers(5)) for f in (on_xla(fn), fn)))
    assert dynaxla.stats().executions > 1


def test_the_gradient_of_a_written_input():
    def fn(x):
        x.unfold(0, 2, 3).mul_(3)
        return x * x

    fast = on_xla(fn)
    assert_close(*(value_and_grads(lambda x, f=f: f(x * 1), numbers(6)) for f in (fast, fn)))


def test_a_checkpoint_after_such_a_write():
    def fn(x):
        y = x.sin() * 1
        y.unfold(0, 1, 2).mul_(2)
        z = checkpoint(lambda a: a.cos() * a, y, use_reentrant=False)
        return z.add_(y).exp()

    assert_close(*(value_and_grads(f, numbers(4)) for f in (on_xla(fn), fn)))


def test_the_diagonal_of_a_view_is_filled():
    def fn(x):
        y = x * 2
        return x.fill_diagonal_(7) + 0, y[1:].t().fill_diagonal_(-1), y

    check_calls(fn, lambda: [numbers(12).view(3, 4)], lambda: [numbers(36).view(4, 9)[1:, 1::2]])
    assert not dynaxla.stats().fallback_ops


def test_a_write_to_an_input_that_overlaps_itself():
    check_calls(lambda x: x.add_(1) * 2, lambda: [numbers(5).unfold(0, 3, 1)])


def test_as_strided_on_an_input_with_gaps():
    def fn(x):
        before = torch.as_strided_copy(x, (3,), (1,), 0)
        x.add_(1)
        return before, x.as_strided((2,), (2,)) + 0, x.as_strided((3,), (1,), 1) + 0

    check_calls(fn, lambda: [numbers(8)[::2]], lambda: [numbers(9)[1::2]])
    assert dynaxla.stats().executions >= 2


def test_as_strided_on_a_permuted_intermediate_after_a_write():
    def fn(x):
        y = (x[:, None] * (x + 1)).t()
        y.tril_()
        return y.as_strided((3,), (2,)) + 0

    check_calls(fn, lambda: [numbers(3)])


def test_as_strided_around_a_written_input_that_needs_a_gradient_is_refused():
    def fn(x):
        x.add_(1)
        return x.as_strided((2,), (2,)) + 0

    with pytest.raises(Exception, match=r"test_aliasing.py:\d+: return x.as_strided"):
        on_xla(fn)((numbers(8).requires_grad_() * 1)[::2])


def test_returned_views_of_another_dtype():
    def fn(x, y):
        n = len(x)
        written = y.view(torch.int32)[1:n].add_(1)
        return x.view(torch.int32)[: n - 1], x[1:].view(torch.uint8).split(n), written, x * 2

    check_calls(fn, lambda: [numbers(4), numbers(4)], lambda: [numbers(7)[2:], numbers(8)[3:]])
    x = numbers(5)
    on_xla(fn)(x, numbers(5))[0].zero_()
    assert x.tolist() == [0, 0, 0, 0, 4]


def test_inputs_that_begin_to_overlap_a_written_one_or_move_against_it():
    def fn(a, b):
        a.add_(1)
        return b * 2

    def slices(first, second):
        return lambda: [(x := numbers(12))[first : first + 4], x[second : second + 4]]

    check_calls(fn, lambda: [numbers(4), numbers(4)], slices(0, 4), slices(6, 1))
    assert dynaxla.stats().graphs == 1
    check_calls(fn, slices(0, 1), slices(0, 2), slices(0, 5), slices(0, 1))
    assert dynaxla.stats().graphs == 3


@pytest.mark.parametrize("kind", ["parameter", "buffer", "static"])
def test_a_written_input_that_begins_to_alias_a_modules_own_tensor(kind):
    class Doubled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = (torch.nn.Buffer if kind == "buffer" else torch.nn.Parameter)(numbers(4))
            self.requires_grad_(False)
            if kind == "static":
                torch._dynamo.mark_static_address(self.w, guard=True)

        def forward(self, x):
            x.add_(1)
            return self.w * 2

    ours, eager = Doubled(), Doubled()
    fast = on_xla(ours)
    for given in (lambda m: numbers(4), lambda m: m.w.data, lambda m: m.w, lambda m: numbers(4)):
        assert_close(fast(given(ours)), eager(given(eager)))
        assert_close(ours.w, eager.w)


class Windows(torch.nn.Module):
    def forward(self, x):
        y = x * 2
        y.unfold(0, 2, 3).add_(1)
        return y


def test_a_program_without_aten_refuses_such_a_write():
    with pytest.raises(dynaxla.FallbackError, match=r"cannot export unfold at .*y.unfold"):
        dynaxla.export(Windows(), (numbers(5),))
    with pytest.raises(dynaxla.FallbackError, match=r"cannot convert unfold at .*y.unfold"):
        dynaxla.to_jax(Windows(), (numbers(5),))
