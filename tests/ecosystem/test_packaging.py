"""From a git URL to a wheel to an installation that knows nothing of the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import torch
torch.compile(lambda x: x * 2 + 1, backend="dynaxla")(torch.ones(3))
import dynaxla
print(dynaxla.__file__, dynaxla.stats().executions)
"""


def sources(package):
    files = [path for path in package.rglob("*") if "__pycache__" not in path.parts]
    return {path.relative_to(package) for path in files if path.is_file()}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_backend_and_the_command_run_once_installed(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"

    def run(*command, **environment):
        settings = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **settings).stdout

    shutil.copytree(ROOT / "dynaxla", clone / "dynaxla")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step)
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index"]
    run(*pip, "wheel", *offline, "--no-build-isolation", f"git+{clone.as_uri()}")
    run(*pip, "install", *offline, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    assert sources(site / "dynaxla") == sources(clone / "dynaxla")

    (tmp_path / "script.py").write_text(SCRIPT)
    command = site / "bin" / "dynaxla"
    printed = run(command, "run", "script.py", PYTHONPATH=str(site))
    assert printed.split() == [str(site / "dynaxla" / "__init__.py"), "1"]
    assert "script.py" in json.dumps(
        json.loads(run(command, "guards", "--json", PYTHONPATH=str(site)))
    )
