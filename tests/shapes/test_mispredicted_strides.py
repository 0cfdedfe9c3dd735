"""Results whose strides torch's fake tensors predict wrongly; see docs/differences.md."""

import pytest
import torch

from tests.helpers import on_xla

pytestmark = [
    pytest.mark.usefixtures("data_dependent"),
    pytest.mark.parametrize(
        "fn",
        [lambda x: x[(x > 0).nonzero()], lambda x: torch.logaddexp(x[0] * 2, x.t())],
        ids=["index", "logaddexp"],
    ),
]


def test_values(fn):
    x = torch.rand(3, 3) + 1
    torch.testing.assert_close(on_xla(fn)(x), fn(x))


@pytest.mark.xfail(raises=AssertionError, reason="torch traces a contiguous result")
def test_strides(fn):
    x = torch.rand(3, 3) + 1
    assert on_xla(fn)(x).stride() == fn(x).stride()
