"""Ops declare what they are, and nothing guesses it from their names."""

import ast
import re
from pathlib import Path

import pytest
import torch

from dynaxla.compat.operators import operator_of
from dynaxla.ir import traits

aten = torch.ops.aten
PACKAGE = Path(__file__).parents[2] / "dynaxla"
OP_NAME = re.compile(r"(\bop|\boperator)\.(name|packet)$|\btarget\.__name__$|^str\(.*\btarget\)$")
DISSECTIONS = {
    *("startswith", "endswith", "removeprefix", "removesuffix"),
    *("find", "split", "rsplit", "partition", "rpartition"),
}


def dissected_names(source):
    """The lines that look at a part of an op's name, also through a local variable."""
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        nodes = list(ast.walk(function))
        local = {
            ast.unparse(node.targets[0])
            for node in nodes
            if isinstance(node, ast.Assign) and OP_NAME.search(ast.unparse(node.value))
        }
        for node in nodes:
            match node:
                case ast.Compare(ast.Constant(), _, [whole]) | ast.Subscript(whole):
                    pass
                case ast.Attribute(whole, method) if method in DISSECTIONS:
                    pass
                case _:
                    continue
            if OP_NAME.search(text := ast.unparse(whole)) or text in local:
                yield node.lineno


@pytest.mark.parametrize(
    "body",
    [
        "return 'max' in op.operator.name",
        "return node.op.name.startswith('aten.sym_')",
        "name = node.op.name; return name.split('.')[1]",
    ],
)
def test_the_search_finds_what_it_looks_for(body):
    assert list(dissected_names(f"def f(): {body}")) == [1]


def test_no_code_looks_at_a_part_of_an_ops_name():
    paths = PACKAGE.rglob("*.py")
    assert not [(p.name, line) for p in paths for line in dissected_names(p.read_text())]


def test_every_declared_op_exists():
    for name in traits._declared:
        namespace, packet, *_ = [*name.split("."), ""]
        if namespace in ("aten", "prims"):
            assert hasattr(getattr(torch.ops, namespace), packet), name


def test_schemas_and_declarations_combine():
    def of(function):
        return traits.of(operator_of(function))

    assert of(aten.add.Tensor) == traits.Traits()
    assert of(aten.add_.Tensor) == traits.Traits(mutating=True)
    assert of(aten.rand.default) == traits.Traits(random=True)
    assert of(aten._unsafe_view.default) == of(aten.view.default)
    assert of(aten.view.default).rearranging
    assert of(aten.view.dtype) == traits.Traits(view=True, keeps_storage_layout=True)
    assert of(aten.mm.default).multiply_adds([(2, 3), (3, 5)], (2, 5)) == 30


def test_a_custom_op_inherits_nothing_from_its_name():
    @torch.library.custom_op("c10d_lookalike::empty_attention_scatter", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    op = operator_of(torch.ops.c10d_lookalike.empty_attention_scatter.default)
    assert traits.of(op) == traits.Traits()
