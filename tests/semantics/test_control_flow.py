"""Branches and loops run inside one XLA executable."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import dynaxla
from tests.helpers import assert_same, check, on_xla, value_and_grads


def test_only_the_branch_taken_can_fail():
    def fn(x, i):
        return torch.cond(
            i.max() < 3, lambda: x[i] * torch.tensor([1.0, 2.0]), lambda: x[i - 3] * 2
        )

    fast, x = on_xla(fn), torch.arange(3.0)
    assert fast(x, torch.tensor([1, 2])).tolist() == [1, 4]
    assert fast(x, torch.tensor([3, 5])).tolist() == [0, 4]
    with pytest.raises(IndexError):
        fast(x, torch.tensor([3, 6]))
    assert dynaxla.stats().xla_compiles == 1


def test_cond_on_a_size_with_padded_operands():
    def fn(x):
        return torch.cond(x.shape[0] > 4, lambda x: x.softmax(0), lambda x: x - x.mean(), (x,))

    fast = on_xla(fn, dynamic=True)
    for rows in (3, 4, 6, 7):
        x = torch.randn(rows)
        assert_same(fast(x), x.softmax(0) if rows > 4 else x - x.mean())
    assert dynaxla.stats().xla_compiles == 2


def test_loop_stops_at_a_failure_and_may_not_run_at_all():
    def fn(links, start):
        step = lambda at, hops: (links.gather(0, at), hops + 1)  # noqa: E731
        return torch.while_loop(lambda at, _: at[0] != 0, step, (start, torch.tensor(0)))[1]

    fast = on_xla(fn)
    assert fast(torch.tensor([0, 0, 3, 1]), torch.tensor([2])) == 3
    assert fast(torch.tensor([0, 0, 3, 1]), torch.tensor([0])) == 0
    with pytest.raises(RuntimeError, match="out of bounds"):
        fast(torch.tensor([0, 0, 3, 7]), torch.tensor([2]))


def test_scan_with_gradients():
    def cell(state, row, weight):
        state = (state @ weight + row).tanh()
        return state, state * 2

    def plain(state, rows, weight):
        outputs = []
        for row in rows:
            state, output = cell(state, row, weight)
            outputs.append(output)
        return state, torch.stack(outputs)

    fast = on_xla(lambda state, rows, weight: scan(lambda s, r: cell(s, r, weight), state, rows))
    args = torch.randn(3), torch.randn(5, 3), torch.randn(3, 3)
    torch.testing.assert_close(value_and_grads(fast, *args), value_and_grads(plain, *args))


def test_map():
    check(
        lambda x, y: map_rows(lambda row, y: row.sin() * y, x, y), torch.randn(4, 3), torch.randn(3)
    )


def test_nested_compile_region():
    block = torch.compiler.nested_compile_region(lambda x, w: (x @ w).sin())
    check(lambda x, w: block(block(x, w), w), torch.randn(2, 3), torch.randn(3, 3), grad=True)


def test_branch_with_an_op_that_has_no_rule_runs_in_aten():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.matrix_exp(), lambda x: x.sin(), (x,))

    fast = on_xla(fn, fallback="allow")
    for x in (torch.rand(3, 3), -torch.rand(3, 3)):
        assert_same(fast(x), x.matrix_exp() if x.sum() > 0 else x.sin())
    assert dynaxla.stats().fallback_ops["higher_order.cond"] == 2
