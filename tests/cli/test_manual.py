"""The walk-through in the manual prints what it says it prints."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "debugging.md"


def comparable(text):
    """Times vary, and so does the amount of boilerplate between versions of torch."""
    return re.sub(r"\d+\.\d+ s|\d+ more with", "...", text).split()


@pytest.mark.slow
def test_the_walk_through(tmp_path):
    walk_through = PAGE.read_text().split("\n## ")[1]
    commands = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", walk_through, re.DOTALL):
        if language == "python":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        for session in block.split("$ ")[1:]:
            line, _, shown = session.partition("\n")
            words = shlex.split(line)
            start = words.index("dynaxla")
            done = subprocess.run(
                [sys.executable, "-m", *words[start:]],
                env=os.environ | dict(word.split("=") for word in words[:start]),
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            assert comparable(done.stdout + done.stderr) == comparable(shown)
            commands.append(line)
    assert len(commands) >= 5 and commands[-1] == "dynaxla recompiles --check"
