"""Producers, users and aliases."""

import torch

from dynaxla.ir.analysis import Analysis
from tests.passes.plans import names, traced


def test_producers_users_and_view_roots():
    def f(x):
        y = x.sin()
        return y.t()[0], y + y

    graph = traced(f, torch.ones(2, 3)).graph
    analysis, [x], [row, total] = Analysis(graph), graph.inputs, graph.outputs
    chain, y = analysis.chain(row)
    assert names(chain) == ["t", "select.int"]
    assert names([analysis.producer(y)]) == ["sin"]
    assert names(analysis.users(y)) == ["t", "add.Tensor"]
    assert analysis.producer(x) is None
    assert analysis.root(total) is total
    assert analysis.is_only_user(chain[1], chain[0].results[0])
    assert not analysis.is_only_user(chain[0], y)


def test_a_write_through_one_alias_reaches_the_others():
    def f(x):
        y = x.sin()
        early = y[0]
        late = y[1].add_(1).unsqueeze(0)
        return y, early, late, x.cos()

    graph = traced(f, torch.ones(2, 3)).graph
    analysis, (y, early, late, other) = Analysis(graph), graph.outputs
    assert analysis.storage(late) is analysis.storage(early) is y
    assert all(map(analysis.is_mutated, (y, early, late)))
    assert not any(map(analysis.is_mutated, (other, *graph.inputs)))
