"""A few of the programs of `make fuzz`, and proof that it notices a fault."""

import dataclasses

import pytest

from tests.fuzz.compare import check
from tests.fuzz.generate import generate
from tests.fuzz.programs import Case

NEGATION = Case(
    seed=0,
    inputs=((("n", 3), "float32", "dense", False, False),),
    lines=(("v0", "-x0"),),
    outputs=("v0",),
    sizes=({"n": 4},),
    dynamic=None,
)


# Among them: overlapping writes, products used twice, a warm cache and gradients.
@pytest.mark.parametrize("seed", [26, 38, 59])
def test_program_agrees_with_eager(seed):
    assert check(generate(seed)) == ""


def test_a_wrong_value_is_noticed():
    assert check(NEGATION, lambda graph, inputs: lambda x: (x + 0,)).startswith("values of v0")


def test_a_program_that_never_reaches_xla_is_noticed():
    only_a_view = dataclasses.replace(NEGATION, lines=(("v0", "x0[1:]"),))
    assert check(only_a_view).startswith("XLA did not run")
