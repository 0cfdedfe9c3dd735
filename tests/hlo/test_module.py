"""Attributes are typed, only the printer makes text, and a module says what it needs."""

import ast
import dataclasses
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

import dynaxla
from dynaxla import hlo
from dynaxla.compat import lapack, xla

PACKAGE = Path(dynaxla.__file__).parent
MLIR_SYNTAX = re.compile(r"#stablehlo|#sdy|\bdense<|\barray<|\btensor<|func\.func | : u?i\d+\b")
# These name an op, whether to print it or to look for it in text.
OP_NAME = re.compile(r"\bstablehlo\\?\.[a-z]")


def parsed():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text())


def strings(tree):
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [c.value for c in constants if isinstance(c.value, str) and c not in docstrings]


def test_only_the_printer_knows_the_syntax():
    for name, tree in parsed():
        if name != "hlo/printer.py":
            assert not list(filter(MLIR_SYNTAX.search, strings(tree))), name
            # compat/ walks JAX's modules, which MLIR has parsed.
            assert name.startswith("compat/") or not any(map(OP_NAME.search, strings(tree))), name


def test_no_code_searches_or_edits_a_printed_module():
    use = re.compile(
        r"module\.text[.\[]| in module\.text|(search|match|sub|findall)\(.*module\.text"
    )
    for path in PACKAGE.rglob("*.py"):
        assert not use.search(path.read_text().replace("module.text.encode", "")), path


def module_of(function, *types):
    with hlo.Builder().active() as builder:
        builder.main.results = function(*(builder.main.add_argument(*t) for t in types))
    return hlo.Module("test", builder.main)


def test_every_kind_of_attribute_reads_back():
    config = {
        "flag": True,
        "count": -3,
        "letter": np.uint8(200),
        "scale": np.float32(0.1),
        "limit": -math.inf,
        "label": 'a "b" \\ \n é',
        "sizes": (2, 3),
        "nested": {"tile": np.int32(8)},
    }
    scalar = (), hlo.f32
    module = module_of(lambda x: hlo.custom_call("kernel", [x], [scalar], config), scalar)
    with make_ir_context():
        read = ir.Module.parse(module.text)
        [main] = read.body.operations
        found = main.regions[0].blocks[0].operations[0].attributes["backend_config"]
        for name in ("flag", "count", "letter", "scale", "limit", "label"):
            assert found[name].value == config[name], name
        types = [str(found[name].type) for name in ("count", "letter", "scale", "limit")]
        assert types == ["i64", "ui8", "f32", "f64"]
        assert (tuple(found["sizes"]), str(found["nested"])) == ((2, 3), "{tile = 8 : i32}")


def test_only_calls_with_the_same_attributes_are_merged():
    values = [0, False, 0.0, -0.0, np.int32(0), np.float32(0), (0,), [0]]

    def calls(x):
        return [hlo.custom_call("k", [x], [((), hlo.f32)], {"a": a})[0] for a in values * 2]

    results = module_of(calls, ((), hlo.f32)).main.results
    assert len({result.op for result in results}) == len(values)


def test_a_module_names_its_live_kernels():
    vector = [2], hlo.f32

    def main(x):
        hlo.custom_call("unread", [x], [vector])
        [x] = hlo.function([vector], lambda y: hlo.custom_call("inner", [y], [vector]))(x)
        return hlo.call_foreign("f", "", [hlo.row_major(x)], [vector], kernels=["foreign"])

    assert module_of(main, vector).kernels == ["foreign", "inner"]


def test_a_kernel_gets_its_attributes_layouts_and_alias():
    lapack.initialize()
    matrix, by_columns = ([2, 2], hlo.f32), [0, 1]

    def cholesky(x):
        return hlo.custom_call(
            "lapack_spotrf_ffi",
            [x],
            [matrix, ((), hlo.i32)],
            {"uplo": np.uint8(ord("L"))},
            operand_layouts=[by_columns],
            result_layouts=[by_columns, None],
            aliases={0: 0},
        )

    device = xla.make_cpu_client(1).local_devices()[0]
    given = jax.device_put(np.float32([[4, 7], [2, 10]]), device)
    factor, info = xla.compile_module(device, module_of(cholesky, matrix).text, {}).execute([given])
    assert (factor.tolist(), info.item()) == ([[2, 7], [1, 3]], 0)
    assert given.tolist() == [[4, 7], [2, 10]]


@pytest.mark.parametrize("aliases", [{}, {1: 0}])
def test_xla_writes_a_result_into_the_argument_that_is_donated_to_it(aliases):
    vector = [64], hlo.f32
    module = dataclasses.replace(module_of(lambda x, y: [x + y], vector, vector), aliases=aliases)
    device = xla.make_cpu_client(1).local_devices()[0]
    executable = xla.compile_module(device, module.text, {})
    ones = jax.device_put(np.ones(64, np.float32), device)
    # XLA overwrites only memory that it has allocated itself.
    [twos] = executable.execute([ones, ones.copy()])
    address = twos.unsafe_buffer_pointer()
    [threes] = executable.execute([ones, twos])
    assert (threes.tolist(), ones.tolist()) == ([3] * 64, [1] * 64)
    assert (threes.unsafe_buffer_pointer() == address) == twos.is_deleted() == bool(aliases)


@pytest.mark.parametrize("aliases", [{0: 1}, {0: 0, 1: 0}])
def test_an_alias_that_cannot_hold_is_refused(aliases):
    module = module_of(lambda x, y: [x + y, x < y], ([2], hlo.f32), ([2], hlo.f32))
    with pytest.raises(ValueError, match="result"):
        dataclasses.replace(module, aliases=aliases)
