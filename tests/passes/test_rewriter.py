"""Patterns, and the nodes that replace them."""

import pytest
import torch

from dynaxla.ir.analysis import Analysis
from dynaxla.ir.patterns import Capture, Pattern
from dynaxla.ir.printer import type_text
from dynaxla.ir.rewriter import Rewriter
from dynaxla.ir.verifier import verify
from dynaxla.passes import pipeline
from tests.helpers import assert_same, check
from tests.passes.plans import interpret, names, traced

aten = torch.ops.aten

SCALED_TWICE = Pattern(
    aten.mul.Tensor, Pattern(aten.mul.Tensor, Capture("x"), Capture("a")), Capture("b")
)


def scale_once(rewriter, match):
    return rewriter.emit(aten.mul.Tensor, match["x"], match["a"] * match["b"])


def rewritten(fn, x, pattern=SCALED_TWICE, build=scale_once):
    plan = traced(fn, x)
    with Rewriter(plan) as rewriter:
        rewriter.apply(pattern, build)
    verify(plan)
    assert_same(interpret(plan, x), list(fn(x)))
    return plan


def test_matches_cascade_and_leave_nothing_behind():
    [node] = rewritten(lambda x: [x * 2 * 3 * 4], torch.randn(3)).graph.nodes
    assert node.args[1] == 24


def test_no_match_if_the_inner_value_is_used_elsewhere_or_written():
    def shared(x):
        y = x * 2
        return y * 3, y

    def written(x):
        x = x.clone()
        y = x * 2
        x.add_(1)
        return [y * 3]

    for fn in (shared, written):
        assert names(rewritten(fn, torch.randn(3)).graph.nodes).count("mul.Tensor") == 2


def test_arguments_are_bound_by_the_schema():
    plan = traced(
        lambda x, y: (x + x, x + y, torch.add(x, x, alpha=2)), torch.ones(2), torch.ones(2)
    )
    doubled = Pattern(aten.add.Tensor, Capture("x"), Capture("x"), alpha=1)
    found = [doubled.match(node, Analysis(plan.graph)) for node in plan.graph.nodes]
    assert [match and match["x"] for match in found] == [plan.graph.inputs[0], None, None]
    with pytest.raises(TypeError, match="no parameter beta"):
        Pattern(aten.add.Tensor, beta=1)


@pytest.mark.parametrize("x", [torch.randn(2, 3), torch.randn(3, 2).t()])
def test_a_replaced_result_keeps_its_strides_and_gains_no_alias(x):
    times_one = Pattern(aten.mul.Tensor, Capture("x"), 1)
    plan = rewritten(lambda x: [x * 1], x, times_one, lambda _, match: match["x"])
    assert "mul.Tensor" not in names(plan.graph.nodes)
    assert interpret(plan, x)[0].data_ptr() != x.data_ptr()


def test_a_replacement_of_another_type_is_refused():
    with pytest.raises(TypeError, match="cannot replace"):
        rewritten(
            lambda x: [x * 2 * 3],
            torch.ones(3),
            build=lambda rewriter, match: rewriter.emit(aten.sum.default, match["x"]),
        )


def test_new_nodes_get_symbolic_types():
    plan = traced(lambda x: [x.sin()], torch.ones(5, 3), mode="symbolic")
    [x] = plan.graph.inputs
    rows, columns = x.tensor.shape
    with Rewriter(plan) as rewriter:
        both = rewriter.emit(aten.cat.default, [x, x])
        best, where = rewriter.emit(aten.max.dim, both, 1)
        flat = rewriter.emit(aten.view.default, x, [rows * columns])
    verify(plan)
    assert [type_text(var.type) for var in (best, where, flat)] == [
        f"float32[{2 * rows}]",
        f"int64[{2 * rows}]",
        f"float32[{rows * columns}]",
    ]


def test_a_pass_that_merges_products_runs_on_xla(monkeypatch):
    merged = []

    def merge(plan, options):
        with Rewriter(plan) as rewriter:
            products = [node for node in rewriter.nodes() if node.op.function is aten.mm.default]
            rewriter.anchor = products[0]
            weights = rewriter.emit(aten.cat.default, [node.args[1] for node in products], 1)
            wide = rewriter.emit(aten.mm.default, products[0].args[0], weights)
            parts = rewriter.emit(aten.split_with_sizes.default, wide, [4, 2], 1)
            for node, part in zip(products, parts, strict=True):
                rewriter.replace(node, part)
        merged.append(names(plan.graph.nodes).count("mm"))

    monkeypatch.setattr(pipeline, "PASSES", [merge, *pipeline.PASSES])
    x = torch.randn(5, 3)
    torch._dynamo.mark_dynamic(x, 0)
    check(lambda x, q, k: ((x @ q).view(-1), x @ k), x, torch.randn(3, 4), torch.randn(3, 2))
    assert merged == [1]
