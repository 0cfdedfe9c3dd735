"""Find the line of the user's code that an FX node came from."""

import functools
import os
import re

import torch
from torch import fx

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def user_line(node: fx.Node) -> str:
    """Such as ``model.py:12: return x.relu()``; empty if torch recorded no stack."""
    return _innermost(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _innermost(stack: str) -> str:
    frames = _FRAME.findall(stack)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    if not frames:
        return ""
    file, line, code = frames[-1]
    return f"{file}:{line}: {code.strip()}" if code.strip() else f"{file}:{line}"
