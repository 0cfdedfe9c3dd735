import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynaxla.errors import NeedsExact
from dynaxla.ir import sizes

A, B = sizes.symbol("a", 0, 9), sizes.symbol("b", 2, 16)
BINARY = [operator.add, operator.sub, operator.mul, sizes.maximum, sizes.minimum]
expressions = st.recursive(
    st.sampled_from([lambda a, b: a, lambda a, b: b])
    | st.integers(-4, 9).map(lambda n: lambda a, b: n),
    lambda inner: (
        st.builds(
            lambda f, x, y: lambda a, b: f(x(a, b), y(a, b)), st.sampled_from(BINARY), inner, inner
        )
        | st.builds(
            lambda f, x, k: lambda a, b: f(x(a, b), k or b),
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.integers(0, 4),
        )
    ),
    max_leaves=6,
)


@given(expressions, st.integers(0, 9), st.integers(2, 16))
def test_sizes_compute_like_ints_and_stay_within_their_bounds(expression, a, b):
    size, value = expression(A, B), expression(a, b)
    assert sizes.substitute(size, {"a": a, "b": b}) == value
    low, high = sizes.bounds(size)
    assert low <= value <= high


def test_what_the_range_settles_is_answered():
    assert B > 1
    assert B != 1
    assert (A + 1) * B - B == B * A
    assert (6 * A * B) // (2 * B) == 3 * A


@pytest.mark.parametrize(
    "ask", [int, bool, range, lambda n: n == 1, lambda n: n < 5, lambda n: n * 0.5]
)
def test_anything_else_needs_the_exact_value(ask):
    with pytest.raises(NeedsExact) as raised:
        ask(A)
    assert raised.value.symbols == {"a"}
