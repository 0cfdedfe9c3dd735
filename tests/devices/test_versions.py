import subprocess
import sys

import pytest
import torch

import dynaxla
from dynaxla.compat import aot
from dynaxla.compat.versions import naming_missing_hooks

WITHOUT_A_HOOK = """
import torch
from jaxlib import _jax
import jax
del _jax.dlpack_managed_tensor_to_buffer
torch.compile(torch.sin, backend="dynaxla")(torch.ones(1))
"""


@pytest.mark.slow
def test_a_hook_that_is_gone_is_named_with_the_versions():
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_HOOK], capture_output=True, text=True)
    last = done.stderr.strip().splitlines()[-1]
    assert "dynaxla needs a private hook that is missing from torch " in last
    assert "dlpack_managed_tensor_to_buffer" in last
    assert "It is tested with torch 2.11" in last


def test_a_hook_with_other_arguments_is_named(monkeypatch):
    monkeypatch.setattr(aot, "aot_autograd", lambda: None)
    with pytest.raises(Exception, match=r"needs a private hook .* unexpected keyword"):
        torch.compile(lambda x: x + 1, backend="dynaxla", options={"cache": False})(torch.ones(1))


def test_other_errors_are_not_blamed_on_versions():
    with pytest.raises(AttributeError), naming_missing_hooks():
        _ = dynaxla.no_such_name
