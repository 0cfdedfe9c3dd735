"""An op that this torch lacks is skipped, and a mistyped one is caught on the pinned torch."""

import ast
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch

from dynaxla.compat import operators
from dynaxla.compat.operators import aten
from dynaxla.frontend import decompositions
from dynaxla.lowering import table

ROOT = Path(__file__).parents[2]
PINNED = re.search(r"^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]


@pytest.fixture(params=["no_such_op", "no_such_op.default", "sin.no_such_overload"])
def absent(request, monkeypatch):
    monkeypatch.setattr(operators, "ABSENT", set())
    namespace = operators._Lenient("aten", torch.ops.aten)
    op = functools.reduce(getattr, request.param.split("."), namespace)
    assert f"aten.{request.param}" in operators.ABSENT
    return op


def test_only_the_ops_that_exist_get_the_rule(absent, monkeypatch):
    monkeypatch.setitem(table.TABLE, "trial", {})
    table.rule(absent, aten.cos.default, target="trial", fingerprint="1")(lambda op, x: x)
    table.pointwise(absent, aten.tan.default, target="trial")(lambda x: x)
    assert set(table.TABLE["trial"]) == {"aten.cos.default", "aten.tan.default"}


def test_an_absent_op_gets_no_decomposition(absent, monkeypatch):
    assert operators.torch_decompositions([absent]) == {}
    monkeypatch.setattr(decompositions, "_of_aten", lambda: {absent: abs, aten.abs.default: abs})
    assert absent not in decompositions.decompositions()
    assert torch.ops.aten.abs.default in decompositions.decompositions()


def test_calling_an_absent_op_names_it(absent):
    with pytest.raises(AttributeError, match=r"has no op aten\..*no_such"):
        absent(torch.ones(1))


@pytest.mark.skipif(not torch.__version__.startswith(PINNED), reason="another torch may lack some")
def test_the_pinned_torch_has_every_op_that_the_package_names():
    for path in (ROOT / "dynaxla").rglob("*.py"):
        if not re.search(r"\b(aten|prims)\b", source := path.read_text()):
            continue
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        lenient = {
            name for name in ("aten", "prims") if vars(module).get(name) is vars(operators)[name]
        }
        # Importing has looked up the names in decorators and tables, but not those in functions.
        for node in ast.walk(ast.parse(source)) if lenient else ():
            if isinstance(node, ast.Attribute) and re.fullmatch(
                r"[\w.]+", name := ast.unparse(node)
            ):
                first, *rest = name.split(".")
                if first in lenient:
                    functools.reduce(getattr, rest[:2], vars(module)[first])
    # pytest asks each global of a test module whether it is a mock or a fixture.
    assert not [name for name in operators.ABSENT if not re.search("mock|pytest", name)]
