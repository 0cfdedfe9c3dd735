"""The package's structure, as docs/how-it-works.md gives it."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "dynaxla"
MODULES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    {"errors", "options", "events", "settings", "bounded_json", "files", "pacing", "locks"},
    {"compat"},
    {"ir"},
    {"kernels"},
    {"hlo"},
    {"lowering"},
    {"targets"},
    {"devices"},
    {"frontend"},
    {"passes"},
    {"cache"},
    {"compiler"},
    {"runtime"},
    {"diagnostics"},
    {"portable"},
    {"backend", "warmup", "bundles"},
    {"interop", "optimizing", "torch_device"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_before_it():
    upward = [
        (str(path), name)
        for path in MODULES
        for name in imports(path)
        if name.startswith("dynaxla.") and LEVEL.get(name.split(".")[1], 0) > LEVEL[part_of(path)]
    ]
    assert not upward


def test_interop_and_bundles_do_not_know_each_other():
    names = {name for path in MODULES if part_of(path) == "interop" for name in imports(path)}
    assert not [name for name in names if name.startswith("dynaxla.bundles")]


def test_builder_knows_nothing_of_torch():
    names = {name for path in MODULES if part_of(path) == "hlo" for name in imports(path)}
    assert not [name for name in names if name.startswith(("torch", "jax", "dynaxla.compat"))]


def test_kernels_know_neither_torch_nor_stablehlo():
    names = {name for path in MODULES if part_of(path) == "kernels" for name in imports(path)}
    allowed = ("dynaxla.kernels", "dynaxla.compat.ffi", "dynaxla.locks")
    assert all(n.startswith(allowed) for n in names if n.startswith(("torch", "jax", "dynaxla")))


def is_private(name):
    root, *rest = name.split(".")
    hidden = any(part.startswith("_") and not part.endswith("__") for part in rest)
    return root == "jaxlib" or (root in ("torch", "jax") and hidden and rest[0] != "ops")


@pytest.mark.parametrize("part", sorted(LEVEL.keys() - {"compat"}))
def test_private_names_stay_in_compat(part):
    for path in (path for path in MODULES if part_of(path) == part):
        attributes = (ast.unparse(node) for node in nodes(path) if isinstance(node, ast.Attribute))
        assert not list(filter(is_private, [*imports(path), *attributes])), path


def test_importing_the_package_imports_neither_torch_nor_jax():
    code = "import sys, dynaxla; sys.exit(bool({'torch', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def spelled(path, kind):
    return [ast.unparse(node) for node in nodes(path) if isinstance(node, kind)]


def test_only_targets_and_devices_ask_which_device_they_are_on():
    question = re.compile(
        r"'(cpu|cuda|gpu|tpu)'|\.(platform|is_cpu|is_cuda)\b|\.target\b.* (==|!=|in) "
    )
    asking = [
        (str(path), text)
        for path in MODULES
        if part_of(path) not in ("targets", "devices")
        for text in spelled(path, ast.Compare) + spelled(path, ast.Attribute)
        if question.search(text) and not text.startswith(("node.target", "user.target", "torch."))
    ]
    assert not asking


def test_lowering_reads_global_state_only_through_its_settings():
    state = re.compile(r"^(torch\.(get_|is_\w+_enabled|are_|backends|utils|cuda)|os\.)")
    emitting = [p for p in MODULES if part_of(p) in ("hlo", "lowering") or "rules" in p.parts]
    assert not [(str(p), a) for p in emitting for a in spelled(p, ast.Attribute) if state.search(a)]
